"""What the checks need in order to run. results.json names the need that a check lacked."""

from collections.abc import Sequence

from mm_conformance.judge import agreement
from mm_conformance.judge.bias import FEWEST_REQUESTS, distinct_requests
from mm_conformance.judge.checks.check import Need
from mm_conformance.judge.checks.observed import AnsweredCase, ScoredAnswer, TargetRun
from mm_conformance.judge.sampling.sample import Sample
from mm_conformance.protocol import routing
from mm_conformance.protocol.engine import FEWEST_LOGPROBS, UNKNOWN
from mm_conformance.results.case import CaseResult
from mm_conformance.results.checks import Problem, Weakness

ANSWER = "answer"
"""The id of the need that every check of a case lacks while the target has not answered."""
SCORES = "scores"
"""The id of the need that every check of a case lacks while the reference has not scored it."""


def has_logprobs(seen: ScoredAnswer, fewest: int = FEWEST_LOGPROBS) -> bool:
    """Return whether the answer has at least `fewest` logprobs a step, or needs none.

    An empty answer has no logprobs to give. It needs none if the reference would end at once too.
    """
    answer = seen.answer
    if answer.tokens or answer.top_k >= fewest:
        return answer.top_k >= fewest
    return not any(agreement.token_flaws(answer, seen.scores, seen.stopped_unseen))


def _tells_routing(seen: ScoredAnswer) -> bool:
    experts = seen.standard.facts.experts
    return experts is not None and routing.told_experts(seen.answer.routing, experts) is not None


def _has_raw_answers(seen: AnsweredCase) -> bool:
    counts = len(seen.case.requests), len(seen.answered.answers), len(seen.answered.on_raw_media)
    return not seen.is_whole or len(set(counts)) == 1


def _is_green(run: TargetRun) -> bool:
    return bool(run.passed) and not any(case.is_red for case in run.cases)


def _pass_or_no_red(cases: Sequence[CaseResult]) -> bool:
    return any(case.status == "pass" for case in cases) or not any(case.is_red for case in cases)


def _has_tried_blank_media(run: TargetRun) -> bool:
    has_tried = any(case.depends_on_media is not None for case in run.cases)
    return has_tried or not run.subject.is_own_reference


def _has_enough_requests(run: TargetRun) -> bool:
    noises = (noise for case in run.passed for noise in (*case.noise, *case.last_noise))
    return distinct_requests(noises) >= FEWEST_REQUESTS


# What the checks of a request need.
PROMPT = Need[ScoredAnswer](
    "prompt",
    "the prompt's ids or its length",
    lambda seen: (seen.answer.prompt_ids, seen.answer.prompt_length) != (None, None),
    otherwise=Weakness("no-prompt-ids"),
)
FINITE_REFERENCE = Need[ScoredAnswer](
    "finite-reference", "finite logprobs from the reference", lambda seen: seen.has_finite_reference
)
LOGPROBS = Need[ScoredAnswer](
    "logprobs", f"{FEWEST_LOGPROBS} logprobs a step", has_logprobs, Weakness("tokens-only")
)
TEXT = Need[ScoredAnswer]("text", "the engine's own text", lambda s: s.answer.text is not None)
FREE_TEXT = Need[ScoredAnswer](
    "free-text",
    "an answer without a `response_format`",
    lambda seen: not seen.answer.is_constrained,
)
ROUTING = Need[ScoredAnswer]("routing", "the target's routing", _tells_routing)
REPLAYED_ROUTING = Need[ScoredAnswer](
    "replayed-routing",
    "a routing that the reference could replay",
    lambda seen: seen.scores.routers and seen.scores.routers.is_replayed,
)
OWN_WEIGHTS = Need[ScoredAnswer](
    "own-weights", "the target's dequantised weights", lambda seen: seen.scores.own is not None
)
TRACE = Need[ScoredAnswer](
    "trace",
    "a trace of the target's layers",
    lambda seen: (layers := seen.scores.layers) and (layers.deviations or not layers.gap),
)

# What the checks of a case need.
RAW_ANSWERS = Need[AnsweredCase](
    "raw-answers",
    "the target's answers to the raw media",
    _has_raw_answers,
    otherwise=Problem(
        "error",
        "the case sends no embeddings, so --reference self has nothing to compare. Give an asset "
        '"send": "embeddings".',
        bad_input=True,
    ),
)
GREEDY = Need[AnsweredCase](
    "greedy",
    "requests without `sampling`",
    lambda seen: not seen.case.samplings,
    otherwise=Problem(
        "error",
        "--reference self cannot judge a request with `sampling`. Leave the case out.",
        bad_input=True,
    ),
)
TIME = Need[AnsweredCase]("time", "a timed attempt", lambda seen: seen.timing)
FIRST_TOKEN_TIME = Need[AnsweredCase](
    "first-token-time",
    "the time of the first token",
    lambda seen: seen.timing and seen.timing.first_token_seconds,
    otherwise=Problem(
        "error",
        (
            "the engine does not report a true time for its first token. Leave out "
            "--max-first-token."
        ),
    ),
)

# What the checks of a case's sampled answers need.
DRAWS = Need[Sample](
    "draws", "a random answer without a `response_format`", lambda sample: sample.sums.draws
)
TWO_ANSWERS = Need[Sample](
    "two-answers", "two random answers to the case", lambda sample: sample.independence.pairs
)

# What the checks of a whole run need.
# The recorder stops an engine that is not as it was asked to be, which then counts as not started.
STARTED = Need[TargetRun]("started", "a target that has started", lambda run: run.subject.info)
JUDGED_CASE = Need[TargetRun](
    "judged-case",
    "a case that is neither skipped nor an error",
    lambda run: any(case.status not in ("skip", "error") for case in run.cases),
)
PASSING_CASE = Need[TargetRun]("passing-case", "a passing case", lambda run: run.passed)
PASS_OR_NO_RED = Need[TargetRun](
    "pass-or-no-red",
    "a passing case, unless no case is red",
    lambda run: _pass_or_no_red(run.cases),
)
ADAPTER_PASS_OR_NO_RED = Need[TargetRun](
    "adapter-pass-or-no-red",
    "a passing case with the adapter, unless no case with the adapter is red",
    lambda run: _pass_or_no_red(run.with_adapter),
)
DEVICE = Need[TargetRun](
    "device",
    "an engine that tells its device",
    lambda run: run.subject.info and run.subject.info.device != UNKNOWN,
    otherwise=Weakness("unknown-device"),
)
DTYPE = Need[TargetRun](
    "dtype",
    "an engine that tells its dtype",
    lambda run: run.subject.info and run.subject.info.dtype != UNKNOWN,
)
CHECKED_WEIGHTS = Need[TargetRun](
    "checked-weights",
    "a comparison of the target's dequantised weights with the model's",
    lambda run: run.subject.weights and run.subject.weights.deviations,
)
ALL_SHARDS = Need[TargetRun]("all-shards", "all shards", lambda run: not run.is_shard)
ALL_CASES = Need[TargetRun]("all-cases", "no `--only`", lambda run: not run.subject.config.only)
NO_REPLAY = Need[TargetRun](
    "no-replay", "no `--schedule`", lambda run: not run.subject.config.schedule
)
NO_FAILURE = Need[TargetRun](
    "no-failure", "no failing case", lambda run: all(case.status != "fail" for case in run.cases)
)
GREEN_CASES = Need[TargetRun]("green-cases", "a passing case, and no red one", _is_green)
BLANK_MEDIA = Need[TargetRun](
    "blank-media", "scores of the answers on blank media", _has_tried_blank_media
)
ENOUGH_REQUESTS = Need[TargetRun](
    "enough-requests",
    f"{FEWEST_REQUESTS} distinct passing requests with logprobs",
    _has_enough_requests,
)

"""The table of all checks. To add one, write its function in a file here, and add a row.

A result's reason is the first thing that was found, so the order of the rows matters.
"""

from collections.abc import Callable

from mm_conformance.judge.checks import (
    all_cases,
    budgets,
    classic,
    coarse,
    exact,
    itself,
    numbers,
    sampler,
    setup,
)
from mm_conformance.judge.checks import needs as need
from mm_conformance.judge.checks.check import Check
from mm_conformance.judge.checks.observed import AnsweredCase, ScoredAnswer, TargetRun
from mm_conformance.judge.sampling.sample import Sample
from mm_conformance.judge.subject import Standard, Subject
from mm_conformance.settings.policy import CheckChoice

OWN_WEIGHTS = "own-weights"
"""The id of the check against the reference on the target's own dequantised weights."""
WEIGHTS = "weights"
"""The id of the check of the target's dequantised weights against the model's."""
BIAS = "bias"
"""The id of the check for an excess of error that the passing cases share."""
ALL_DRAWS = "all-draws"
"""The id of the check of the random tokens of all passing cases together."""

_NO_TIME_IS_EXCUSED = "A known failure does not excuse a broken time budget"


def _chosen(choice: CheckChoice) -> Callable[[Standard], bool]:
    return lambda standard: standard.policy.check == choice


def _may_take_media(subject: Subject) -> bool:
    is_text_only = subject.facts is not None and set(subject.facts.modalities) == {"text"}
    return not is_text_only or subject.is_own_reference


REQUEST_CHECKS: tuple[Check[Standard, ScoredAnswer], ...] = (
    Check(
        "prompt",
        "The target's prompt is the same as the reference's.",
        exact.prompt,
        (need.PROMPT,),
    ),
    Check(
        "shape",
        "The answer's tokens, logprobs and ending do not contradict each other.",
        exact.shape,
    ),
    Check(
        "expert-count",
        "Each token takes as many experts as the model says.",
        exact.expert_count,
        (need.ROUTING,),
        applies=lambda standard: standard.facts.experts,
    ),
    Check(
        "stop",
        "If an answer stops without an end token, the reference would stop there too.",
        numbers.stop,
        (need.FINITE_REFERENCE,),
    ),
    Check(
        "logprobs",
        "The logprobs lie within a multiple of the noise floor of the reference's.",
        numbers.logprobs,
        (need.FINITE_REFERENCE, need.LOGPROBS),
        applies=_chosen("noise"),
    ),
    Check(
        "choice",
        "The tokens that are chosen and listed are near the reference's best.",
        numbers.choice,
        (need.FINITE_REFERENCE,),
        applies=_chosen("noise"),
    ),
    # This check runs under every --check, since replaying the routing would hide a broken router.
    Check(
        "routing",
        "The experts that the target takes are near the reference's best.",
        numbers.routing,
        (need.FINITE_REFERENCE, need.REPLAYED_ROUTING),
        applies=lambda standard: standard.facts.experts,
    ),
    Check(
        OWN_WEIGHTS,
        "A target with declared quantised weights conforms to a reference that uses the target's "
        "own weights.",
        numbers.own_weights,
        (need.FINITE_REFERENCE, need.OWN_WEIGHTS),
        applies=lambda standard: (
            standard.policy.check == "noise" and standard.precision.weight_bits
        ),
    ),
    Check(
        "layers",
        "With 4-bit activations, each layer conforms on the input that the target gave it.",
        coarse.layers,
        (need.TRACE,),
        applies=lambda standard: (
            standard.policy.check == "noise" and standard.precision.has_coarse_activations
        ),
    ),
    Check(
        "floor",
        "The noise floor is low enough to show a small fault.",
        numbers.floor,
        (need.FINITE_REFERENCE,),
        applies=_chosen("noise"),
    ),
    Check(
        "spikes",
        "A short answer does not pass only because its errors could come from flipped routers.",
        numbers.spikes,
        (need.FINITE_REFERENCE,),
        applies=_chosen("noise"),
    ),
    Check(
        "tokens",
        "Every token is the reference's best.",
        classic.tokens,
        (need.FINITE_REFERENCE,),
        applies=_chosen("tokens"),
    ),
    Check(
        "text",
        "The answer's text is that of the reference's own answer.",
        classic.text,
        (need.FINITE_REFERENCE,),
        applies=_chosen("text"),
    ),
    Check(
        "top-k",
        "Where the two sides first differ, each one's token is among the other's top k.",
        classic.top_k,
        (need.FINITE_REFERENCE,),
        applies=_chosen("top-k"),
    ),
    Check(
        "n",
        "A request with `sampling` gets as many answers as its `n` asks for.",
        sampler.choices,
        applies=lambda standard: standard.sampler,
    ),
    Check(
        "endings",
        "An answer ends where `stop`, `stop_token_ids` and `min_tokens` say, and nowhere else.",
        sampler.endings,
        (need.FINITE_REFERENCE,),
        applies=lambda standard: standard.sampler,
    ),
    Check(
        "allowed-tokens",
        "Each token is one that the request's bias, penalties and cuts allow.",
        sampler.allowed_tokens,
        (need.FINITE_REFERENCE, need.FREE_TEXT),
        applies=lambda standard: standard.sampler,
    ),
    Check(
        "response-format",
        "The text is JSON that is valid under the request's `response_format`.",
        sampler.response_format,
        applies=lambda standard: "response_format" in standard.parameters,
    ),
    Check(
        "spelling",
        "The engine's text is what its tokens spell.",
        exact.spelling,
        (need.FINITE_REFERENCE, need.TEXT),
    ),
)
"""The checks of each request's answer, against the reference's scores."""

CASE_CHECKS: tuple[Check[Subject, AnsweredCase], ...] = (
    Check(
        "shape",
        "Under `--reference self`, each answer's tokens, logprobs and ending do not contradict "
        "each other.",
        itself.shape,
        applies=lambda subject: subject.is_own_reference,
    ),
    Check(
        "embeddings",
        "Under `--reference self`, the engine gives the same answers to embeddings as to the raw "
        "media.",
        itself.embeddings,
        (need.GREEDY, need.RAW_ANSWERS),
        applies=lambda subject: subject.is_own_reference,
    ),
    Check(
        "latency",
        "The case keeps to `--max-latency`.",
        budgets.latency,
        (need.TIME,),
        applies=lambda subject: subject.policy.max_latency,
        inexcusable=_NO_TIME_IS_EXCUSED,
    ),
    Check(
        "first-token",
        "The case keeps to `--max-first-token`.",
        budgets.first_token,
        (need.TIME, need.FIRST_TOKEN_TIME),
        applies=lambda subject: subject.policy.max_first_token,
        inexcusable=_NO_TIME_IS_EXCUSED,
    ),
    Check(
        "throughput",
        "The case keeps to `--min-tokens-per-second`.",
        budgets.throughput,
        (need.TIME,),
        applies=lambda subject: subject.policy.min_tokens_per_second,
        inexcusable=_NO_TIME_IS_EXCUSED,
    ),
)
"""The checks of each attempt at a case as a whole."""

SAMPLE_CHECKS: tuple[Check[Standard, Sample], ...] = (
    Check(
        "independence",
        "No two random answers agree for longer than chance explains.",
        sampler.independence,
        (need.TWO_ANSWERS,),
        applies=lambda standard: standard.is_random,
    ),
    Check(
        "seed",
        "A request with a seed gets the same tokens each time.",
        sampler.seeds,
        applies=lambda standard: standard.is_random and "seed" in standard.parameters,
    ),
    Check(
        "distribution",
        "The random tokens follow the distribution that their parameters ask for.",
        sampler.distribution,
        (need.DRAWS,),
        applies=lambda standard: standard.is_random,
    ),
)
"""The checks of all sampled answers to one case together, over all its attempts."""

RUN_CHECKS: tuple[Check[Subject, TargetRun], ...] = (
    Check(
        "lora-used",
        "Some passing case has a request with the LoRA adapter.",
        setup.lora_used,
        (need.ALL_SHARDS, need.ALL_CASES, need.NO_REPLAY, need.ADAPTER_PASS_OR_NO_RED),
        applies=lambda subject: subject.config.lora,
    ),
    Check(
        "device",
        "The engine runs on the device that was asked for.",
        setup.device,
        (need.STARTED, need.DEVICE),
        applies=lambda subject: subject.target.device,
    ),
    Check(
        "dtype",
        "The engine computes in the dtype that was asked for.",
        setup.dtype,
        (need.STARTED, need.DTYPE),
    ),
    Check(
        "loaded",
        "The engine has the layers and the adapter that were asked for.",
        setup.loaded,
        (need.STARTED,),
    ),
    Check(
        WEIGHTS,
        "The dequantised weights that a target hands over are the model's, but for rounding.",
        coarse.weights,
        (need.CHECKED_WEIGHTS,),
        applies=lambda subject: subject.policy.check == "noise" and subject.precision.weight_bits,
    ),
    Check(
        "described",
        "The recording says what the target ran on.",
        setup.described,
        (need.JUDGED_CASE,),
    ),
    Check(
        "known-failures",
        "Every known failure matches a case.",
        setup.known_failures,
        applies=lambda subject: subject.policy.known_failures,
    ),
    Check(
        "any-passed",
        "At least one case passes, so the cases are not all skipped or known failures.",
        all_cases.any_passed,
        (need.ALL_SHARDS, need.PASS_OR_NO_RED),
    ),
    Check(
        "all-sent",
        "Under `stress`, each request of your own cases is sent whole, with logprobs.",
        all_cases.all_sent,
        (need.NO_REPLAY, need.NO_FAILURE),
        applies=lambda subject: subject.config.stress,
    ),
    Check(
        BIAS,
        "Taken together, the passing cases have no more error than rounding explains.",
        all_cases.bias,
        (need.ALL_SHARDS, need.NO_FAILURE, need.ENOUGH_REQUESTS),
    ),
    Check(
        "few-spikes",
        "At most a fifth of the passing requests pass only because their errors could come from "
        "flipped routers.",
        all_cases.few_spikes,
        (need.ALL_SHARDS, need.PASSING_CASE),
    ),
    Check(
        "media",
        "Some passing case would fail on blank media.",
        all_cases.media,
        (need.ALL_SHARDS, need.NO_REPLAY, need.GREEN_CASES, need.BLANK_MEDIA),
        applies=_may_take_media,
    ),
)
"""The checks of all cases on one target together."""

SAMPLED_RUN_CHECKS: tuple[Check[Subject, TargetRun], ...] = (
    Check(
        ALL_DRAWS,
        "The random tokens of all passing cases together follow their distributions, and are "
        "enough to show a wrong temperature.",
        sampler.all_draws,
        (need.ALL_SHARDS, need.NO_REPLAY, need.NO_FAILURE),
    ),
    Check(
        "all-seeds",
        "Most answers that have the same seed begin with the same tokens.",
        sampler.all_seeds,
        (need.ALL_SHARDS, need.NO_FAILURE),
    ),
    Check(
        "all-formats",
        "At least one answer with a `response_format` is complete, and the grammars leave enough "
        "logprobs to judge the model.",
        sampler.all_formats,
        (need.ALL_SHARDS, need.NO_REPLAY, need.NO_FAILURE),
    ),
)
"""The further checks of all cases on one target, if some of them have `sampling`."""

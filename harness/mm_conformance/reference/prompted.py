"""The base class of the references that build their prompts with a transformers processor."""

import abc
import contextlib
import copy
import functools
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from mm_conformance.families.cuts import refuse_cut_media
from mm_conformance.families.prompting import Prompter
from mm_conformance.families.sizes import measure
from mm_conformance.protocol.codec import IdTable, digest
from mm_conformance.protocol.engine import Answer, Refusal, Setup, SetupError
from mm_conformance.protocol.query import Query
from mm_conformance.protocol.reference import (
    CHECK_ITSELF,
    KEPT_IDS,
    Job,
    ModelFacts,
    Scored,
    TooLongError,
    UnfitError,
)
from mm_conformance.reference import forward, self_check
from mm_conformance.reference.facts import vocabulary
from mm_conformance.reference.routing import RouterControl
from mm_conformance.worker.capacity import usable_cores

T = TypeVar("T")


@dataclass(frozen=True)
class _PassOutput:
    """What one forward pass gave. `routers` is None if the model has no experts."""

    prompt_ids: tuple[int, ...]
    logits: Any
    routers: RouterControl | None


class _ScalingInFloats(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """A torch mode that resizes 8-bit pictures in floats, and rounds the result back to bytes."""

    def __torch_function__(
        self, function: Any, _: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is not torch.nn.functional.interpolate or args[0].dtype != torch.uint8:
            return function(*args, **kwargs or {})
        return function(args[0].float(), *args[1:], **kwargs or {}).round().clamp(0, 255).byte()


class PromptedReference(abc.ABC):
    """A reference that builds the prompts, and turns logits into scores.

    A subclass loads the model, sets `facts`, and implements `logits` and `generate`.
    """

    facts: ModelFacts
    measure = staticmethod(measure)

    def __init__(self, setup: Setup) -> None:
        torch.set_num_threads(usable_cores())
        torch.set_grad_enabled(False)
        self.prompter = Prompter(setup)
        self._latest_inputs: tuple[str, dict[str, Any]] = "", {}

    @abc.abstractmethod
    def logits(self, job: Job, inputs: dict[str, Any], routers: RouterControl | None) -> Any:
        """Return the logits that predict each of the job's tokens, and the token after the last."""

    @abc.abstractmethod
    def generate(self, queries: Sequence[Query]) -> list[Answer]: ...

    def vocabulary(self) -> list[str]:
        return vocabulary(self.prompter.tokenizer, self.facts.vocabulary_size)

    def prompt_ids(self, query: Query) -> list[int]:
        inputs = self.prompter.encode([query])
        return list(inputs[forward.prompt_key(inputs)][0].tolist())

    def check(self, query: Query) -> None:
        """Raise a `TooLongError` if the processor would cut off the query's sound or video."""
        refuse_cut_media(self.prompter, query)

    def check_itself(self, query: Query) -> None:
        """Raise a `SetupError` if the reference cannot be trusted with requests like this query.

        It generates a few tokens, and checks that its single scoring pass gives the same logprobs.
        A crash in either step also becomes a `SetupError`, but a `Refusal` or `UnfitError` for the
        query is passed on.
        """
        query = replace(query, max_tokens=self_check.TOKENS, ignore_eos=True)
        self._inputs(Job(query, (0,) * query.max_tokens))
        try:
            (answer,) = self.generate([query])
            job = Job(query, answer.tokens, routing=answer.routing)
            passed = self._alone(functools.partial(self._pass, job))
            cause = None
            problem = self_check.disagreement(answer, passed.prompt_ids, passed.logits)
            remedy = f"--reference-option {CHECK_ITSELF}=false goes on at your own risk"
        except (Refusal, UnfitError):
            raise
        except Exception as error:
            traceback.print_exc()
            cause = error
            problem = f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
            remedy = "logs/reference.log has the traceback"
        if problem:
            raise SetupError(
                f"{problem.rstrip('.')}. Try another transformers with --reference-python, or "
                f"leave such cases out with --lacks; {remedy}."
            ) from cause

    def _alone(self, work: Callable[[], T]) -> T:
        """Call `work`, which uses the model while no other pass runs, and return its result.

        A reference that streams weights overrides this method.
        """
        return work()

    def score(self, job: Job, ids: IdTable) -> Scored:
        return self._scored(job, functools.partial(self._pass, job), ids)

    def _scored(self, job: Job, outcome: Callable[[], _PassOutput], ids: IdTable) -> Scored:
        """Return the logprobs of `ids` and of the best tokens, from the pass `outcome()`.

        For a mixture of experts, the result also says how the tokens were routed, if all routers
        were seen.
        """
        passed = outcome()
        logits = passed.logits.float()
        logprobs = logits.log_softmax(-1)
        best = logprobs.topk(min(KEPT_IDS, logprobs.shape[-1])).indices
        kept = torch.cat([torch.tensor(ids), best], dim=1)
        text = self.prompter.tokenizer.decode(
            job.tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        scored = Scored(passed.prompt_ids, kept.numpy(), logprobs.gather(1, kept).numpy(), text)
        leading = best[:, :1]
        normalisers = logits.gather(1, leading) - logprobs.gather(1, leading)
        scored = replace(scored, normalisers=normalisers[:, 0].numpy())
        if not passed.routers or (leads := passed.routers.leads) is None:
            return scored
        routers = passed.routers
        return replace(
            scored, leads=leads, routing=routers.own_routing, is_replayed=routers.is_replayed
        )

    def _pass(self, job: Job) -> _PassOutput:
        inputs, prompt_ids = self._inputs(job)
        experts = self.facts.experts
        routers = (
            RouterControl(experts, job, len(prompt_ids) + len(job.tokens)) if experts else None
        )
        return _PassOutput(prompt_ids, self.logits(job, inputs, routers).cpu(), routers)

    def _inputs(self, job: Job) -> tuple[dict[str, Any], tuple[int, ...]]:
        """Return the model's inputs for the job's prompt, and the prompt's token ids.

        Raise a `TooLongError` if the prompt and the answer do not fit the model's context.
        """
        inputs = self._encoded(job)
        if job.double_start:
            start = self.prompter.tokenizer.bos_token_id
            encoder_decoder = self.prompter.is_encoder_decoder
            inputs = forward.with_start_doubled(inputs, None if encoder_decoder else start)
        prompt_ids = tuple(inputs[forward.prompt_key(inputs)][0].tolist())
        limit = self.prompter.context_length
        if limit and len(prompt_ids) + len(job.tokens) > limit:
            raise TooLongError(
                f"a prompt of {len(prompt_ids)} tokens and an answer of {len(job.tokens)} are over "
                f"the model's limit of {limit}. Use less text, smaller media or fewer frames."
            )
        return inputs, prompt_ids

    def _encoded(self, job: Job) -> dict[str, Any]:
        """Return a copy of what the processor makes of the job's query.

        The latest result is used again, since the twin's pass follows the reference's. A query
        without a date is not, if the template would read the clock for it.
        """
        key = digest([job.query, job.query.for_the_template, job.float_resizer, job.pillow_resizer])
        reads_clock = self.prompter.dated_template and not job.query.date
        if self._latest_inputs[0] != key or reads_clock:
            with _ScalingInFloats() if job.float_resizer else contextlib.nullcontext():
                inputs = self.prompter.encode([job.query], pillow_resizer=job.pillow_resizer)
            self._latest_inputs = key, inputs
        return copy.deepcopy(self._latest_inputs[1])

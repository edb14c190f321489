"""What the references that prompt through transformers share: all but the logits."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import torch

from mm_conformance.capacity import usable_cores
from mm_conformance.codec import IdTable
from mm_conformance.families.cuts import refuse_cut_media
from mm_conformance.families.prompting import Prompter
from mm_conformance.protocol.engine import Setup
from mm_conformance.protocol.query import Query
from mm_conformance.protocol.reference import KEPT_IDS, Job, ModelFacts, Scored, TooLongError
from mm_conformance.reference import forward
from mm_conformance.reference.facts import vocabulary


class PromptedReference(abc.ABC):
    facts: ModelFacts

    def __init__(self, setup: Setup) -> None:
        torch.set_num_threads(usable_cores())
        torch.set_grad_enabled(False)
        self.prompter = Prompter(setup)

    @abc.abstractmethod
    def logits(self, job: Job, inputs: dict[str, Any]) -> Any:
        """Before each of the job's tokens, and after the last."""

    def vocabulary(self) -> list[str]:
        return vocabulary(self.prompter.tokenizer, self.facts.vocabulary_size)

    def prompt_ids(self, query: Query) -> list[int]:
        inputs = self.prompter.encode([query])
        return list(inputs[forward.prompt_key(inputs)][0].tolist())

    def check(self, query: Query) -> None:
        refuse_cut_media(self.prompter, query)

    def score(self, job: Job, ids: IdTable) -> Scored:
        return self._scored(job, functools.partial(self._pass, job), ids)

    def _scored(self, job: Job, outcome: Callable[[], tuple[Any, Any]], ids: IdTable) -> Scored:
        prompt_ids, logits = outcome()
        logprobs = logits.float().log_softmax(-1)
        best = logprobs.topk(min(KEPT_IDS, logprobs.shape[-1])).indices
        kept = torch.cat([torch.tensor(ids), best], dim=1)
        text = self.prompter.tokenizer.decode(job.tokens, skip_special_tokens=True)
        return Scored(prompt_ids, kept.numpy(), logprobs.gather(1, kept).numpy(), text)

    def _pass(self, job: Job) -> tuple[tuple[int, ...], Any]:
        """The prompt's ids, and the logits."""
        inputs = self.prompter.encode([job.query], pillow_resizer=job.pillow_resizer)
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
        return prompt_ids, self.logits(job, inputs).cpu()

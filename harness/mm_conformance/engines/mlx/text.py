"""Loads and runs a text model with mlx-lm."""

from collections.abc import Sequence

import mlx.core as mx
import mlx_lm
import numpy as np
from mlx_lm.generate import BatchGenerator, generate_step

from mm_conformance.engines.mlx import layers
from mm_conformance.families.prompting import Prompter
from mm_conformance.protocol.codec import Array
from mm_conformance.protocol.engine import Answer, Setup
from mm_conformance.protocol.greedy import Transcript
from mm_conformance.protocol.query import Query


class Library:
    """Answers a case's requests as one batch of mlx-lm's own generator, as its server does."""

    def __init__(self, setup: Setup, prefill_step_size: int) -> None:
        remote = {"trust_remote_code": True} if setup.trust_remote_code else {}
        self.model, self._tokenizer = mlx_lm.load(
            setup.model, remote, revision=setup.revision, **remote
        )
        self._top_k, self._prefill_step_size = setup.top_k, prefill_step_size

    def generate(self, prompter: Prompter, queries: Sequence[Query]) -> list[Answer]:
        prompts = [self._prompt_ids(prompter, query) for query in queries]
        transcripts = [
            Transcript(*pair, prompter.end_ids, self._top_k)
            for pair in zip(queries, prompts, strict=True)
        ]
        generator = BatchGenerator(self.model, prefill_step_size=self._prefill_step_size)
        try:
            ids = generator.insert(prompts, [query.max_tokens for query in queries])
            by_id, shared = dict(zip(ids, transcripts, strict=True)), set[int]()
            while responses := generator.next_generated():
                shared.update(each.uid for each in responses if len(responses) > 1)
                for each in responses:
                    by_id[each.uid].add(np.array(each.logprobs.astype(mx.float32)), each.token)
                generator.remove(
                    [
                        each.uid
                        for each in responses
                        if by_id[each.uid].stop and not each.finish_reason
                    ]
                )
        finally:
            generator.close()
        return [transcript.answer(batched=uid in shared) for uid, transcript in by_id.items()]

    def hidden_states(self, prompter: Prompter, query: Query, tokens: Sequence[int]) -> list[Array]:
        ids = mx.array([*self._prompt_ids(prompter, query), *tokens])
        steps = generate_step(
            ids, self.model, max_tokens=1, prefill_step_size=self._prefill_step_size
        )
        return layers.hidden_states(self.model.layers, len(ids), lambda: list(steps))

    def _prompt_ids(self, prompter: Prompter, query: Query) -> list[int]:
        text = prompter.text(query)
        return list(
            self._tokenizer.encode(text, add_special_tokens=prompter.adds_special_tokens(text))
        )

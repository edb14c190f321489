"""Computes real distributions for the simulation, from SmolLM2 on the prompts of `@sampling`.

The model in bfloat16 stands for the target, so its logits have ties and differ from the reference's
in the tail too. The reference is the model in float32, and the twin has other bfloat16 kernels.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers

from mm_conformance import Config
from mm_conformance.cases.suite import load_suite
from mm_conformance.judge.checks.observed import ScoredAnswer
from mm_conformance.judge.sampling.candidates import Candidates
from mm_conformance.judge.subject import Standard
from mm_conformance.protocol.engine import TOP_K, Answer
from mm_conformance.protocol.precision import Precision
from mm_conformance.protocol.query import Query
from mm_conformance.protocol.reference import KEPT_IDS, Job, ModelFacts, Scored
from mm_conformance.protocol.sampling import SamplerInfo, Sampling
from mm_conformance.reference.facts import vocabulary
from mm_conformance.run.score.assemble import assemble
from mm_conformance.run.score.compute import Tables, best_ids
from mm_conformance.run.score.plan import Passes
from testbed.components import SMOLLM2

_TOKENS, _ANSWERS_TO_A_PROMPT, _TEMPERATURE = 56, 3, 0.8


@dataclass(frozen=True)
class RealAnswer:
    """One answer, with what the judge knows of each step and with the whole truth about it."""

    seen: Candidates
    prompt: list[int]
    tokens: list[int]
    logits: Any
    """The target's logits of every token, with a row for each step."""
    reference: Any
    """The reference's logprobs of every token, with a row for each step."""


@torch.no_grad()
def real_answers() -> Iterator[RealAnswer]:
    """Yield answers that were sampled from the reference, with a fixed seed."""
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    load = transformers.AutoModelForCausalLM.from_pretrained
    reference, target = load(SMOLLM2, dtype=torch.float32), load(SMOLLM2, dtype=torch.bfloat16)
    twin = load(SMOLLM2, dtype=torch.bfloat16, attn_implementation="eager")
    facts = ModelFacts(("text",), reference.config.vocab_size, (tokenizer.eos_token_id,))
    pieces = vocabulary(tokenizer, facts.vocabulary_size)
    (case,) = load_suite(Config(cases=("@sampling",)), {"sampling/uncut"})
    for text in dict.fromkeys(request.messages[0].parts[-1] for request in case.requests):
        chat = [{"role": "user", "content": text}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        settings = {"do_sample": True, "temperature": _TEMPERATURE, "top_k": 0, "top_p": 1.0}
        lengths = {"max_new_tokens": _TOKENS, "min_new_tokens": _TOKENS}
        rows = reference.generate(
            **inputs, **settings, **lengths, num_return_sequences=_ANSWERS_TO_A_PROMPT
        )
        for row in rows:
            logits = [
                model(row[None]).logits[0, -_TOKENS - 1 :].float()
                for model in (target, reference, twin)
            ]
            yield _real_answer(
                row[:-_TOKENS].tolist(), row[-_TOKENS:].tolist(), logits, facts, pieces
            )


def _real_answer(
    prompt: list[int], tokens: list[int], logits: list[Any], facts: ModelFacts, pieces: list[str]
) -> RealAnswer:
    """Score an answer as the harness does. `logits` are the target's, reference's and twin's."""
    own, reference, _ = (each.log_softmax(-1) for each in logits)
    top = own.topk(TOP_K)
    tables = top.indices[:-1].numpy(), top.values[:-1].double().numpy()
    answer = Answer(tuple(tokens), "length", tuple(prompt), *tables, sampling=Sampling())
    asked = np.hstack(
        [np.array([[*tokens, 0]]).T, np.tile(facts.end_ids, (len(own), 1)), top.indices]
    )
    ids = np.hstack([asked, reference.topk(KEPT_IDS).indices])

    def scored(table: Any) -> Scored:
        logprobs = np.take_along_axis(table.log_softmax(-1).numpy(), ids, 1)
        return Scored(tuple(prompt), ids, logprobs, "", normalisers=table.logsumexp(-1).numpy())

    plain, twin = map(scored, logits[1:])
    passes = Passes(answer, Job(Query(()), answer.tokens), asked)
    scores = assemble(passes, Tables(plain, {"twin": twin}, best_ids(plain)), facts, pieces)
    standard = Standard(facts, Precision("bfloat16"), sampler=SamplerInfo())
    sampled = ScoredAnswer(answer, scores, len(tokens), False, standard).sampled
    assert sampled is not None
    return RealAnswer(sampled.seen, prompt, tokens, logits[0][:-1].numpy(), reference[:-1].numpy())

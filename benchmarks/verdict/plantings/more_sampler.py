"""Faults in the state of real vLLM's sampler, in its endings and grammars, and in speculation.

They leave the model and its raw logprobs as they are.
"""

import json
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from vllm.model_executor.layers.utils import get_token_bin_counts_and_mask
from vllm.v1.core.sched import scheduler
from vllm.v1.engine import detokenizer
from vllm.v1.engine.parallel_sampling import ParentRequest
from vllm.v1.sample import rejection_sampler
from vllm.v1.sample.logits_processor import builtin
from vllm.v1.sample.ops import penalties
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p
from vllm.v1.structured_output import request as structured_request
from vllm.v1.structured_output.backend_types import StructuredOutputOptions

from benchmarks.verdict.plantings.serving import around, runner_of

_LIMITS = {"enum", "const", "pattern", "format", "multipleOf", "minLength", "maxLength"}
_LIMITS |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minItems", "maxItems"}


def processor_of(engine: Any, kind: Any) -> Any:
    processors = runner_of(engine).input_batch.logitsprocs.all
    return next(processor for processor in processors if isinstance(processor, kind))


def top_p_beside_top_k(engine: Any) -> None:
    """A fused kernel makes both cuts on the same probabilities, so top_p keeps too many tokens."""

    def draw(original: Any, logits: Any, generators: Any, top_k: Any, top_p: Any) -> Any:
        is_cut = apply_top_k_top_p(logits.clone(), top_k, None).isneginf()
        logits = apply_top_k_top_p(logits, None, top_p).masked_fill(is_cut, float("-inf"))
        return original(logits, generators, None, None)

    around(runner_of(engine).sampler.topk_topp_sampler, "forward", draw)


def absolute_min_p(engine: Any) -> None:
    """min_p is not scaled by the probability of the best token, which is always kept."""
    processor = processor_of(engine, builtin.MinPLogitsProcessor)

    def cut(logits: Any) -> Any:
        if not processor.min_p_count:
            return logits
        probabilities = logits.softmax(-1)
        least = torch.minimum(processor.min_p, probabilities.amax(-1, keepdim=True))
        return logits.masked_fill(probabilities < least, float("-inf"))

    processor.apply = cut


def repetition_penalty_compounds(engine: Any) -> None:
    """repetition_penalty is applied for each occurrence of a token, and not once."""

    def penalise(original: Any, logits: Any, prompts: Any, outputs: Any, *numbers: Any) -> Any:
        rows, width = logits.shape
        counts, _ = get_token_bin_counts_and_mask(torch.cat([prompts, outputs], 1), width, rows)
        # The original applies the penalty for the first occurrence.
        further = (numbers[-1][:, None] ** (counts - 1).clamp(min=0)).clamp(1e-20, 1e20)
        logits = torch.where(logits > 0, logits / further, logits * further)
        return original(logits, prompts, outputs, *numbers)

    around(penalties, "apply_penalties", penalise)


def reused_row_keeps_counts(engine: Any) -> None:
    """A new request is also penalised for the answer of the last request that ended in its row."""
    runner = runner_of(engine)
    batch = runner.input_batch
    left: dict[int, list[int]] = {}
    inherited: dict[str, list[int]] = {}

    def remove(original: Any, name: str) -> Any:
        if (row := batch.req_id_to_index.get(name)) is not None:
            left[row] = list(batch.req_output_token_ids[row])
        return original(name)

    def add(original: Any, request: Any) -> Any:
        row = original(request)
        inherited[request.req_id] = left.pop(row, [])
        return row

    def penalise(original: Any, logits: Any, metadata: Any, outputs: Any) -> Any:
        if not metadata.no_penalties:
            outputs = [inherited[n] + own for n, own in zip(batch.req_ids, outputs, strict=True)]
        return original(logits, metadata, outputs)

    around(batch, "remove_request", remove)
    around(batch, "add_request", add)
    around(runner.sampler, "apply_penalties", penalise)


def logit_bias_stays_in_its_row(engine: Any) -> None:
    """A request that is moved to another row loses its logit_bias, and gets the one left there."""

    def update(original: Any, change: Any) -> Any:
        if change:
            gone = [source for source, _, _ in change.moved if source >= change.batch_size]
            change = replace(change, removed=[*change.removed, *gone], moved=[])
        return original(change)

    around(processor_of(engine, builtin.LogitBiasLogitsProcessor), "update_state", update)


def min_tokens_spares_stop_tokens(engine: Any) -> None:
    """min_tokens forbids the model's end token, but not the request's stop_token_ids."""

    def add(original: Any, parameters: Any, *rest: Any) -> Any:
        if (state := original(parameters, *rest)) is None:
            return None
        least, outputs, forbidden, is_structured = state
        return least, outputs, forbidden - set(parameters.stop_token_ids or ()), is_structured

    around(processor_of(engine, builtin.MinTokensLogitsProcessor), "add_request", add)


def split_stop_string_missed(engine: Any) -> None:
    """Only the text of the newest token is searched for stop strings."""

    def search(original: Any, output_text: str, new_char_count: int, **more: Any) -> Any:
        start = len(output_text) - new_char_count
        if (found := original(output_text[start:], new_char_count, **more)) is None:
            return None
        string, end = found
        return string, (end if end < 0 else start + end)

    around(detokenizer, "check_stop_strings", search)


def only_first_stop_token(engine: Any) -> None:
    """The check for an ending has room for one stop token besides the model's end token."""

    def check(original: Any, request: Any, *rest: Any) -> Any:
        parameters = request.sampling_params
        given = parameters.stop_token_ids
        parameters.stop_token_ids = given and given[:1]
        try:
            return original(request, *rest)
        finally:
            parameters.stop_token_ids = given

    around(scheduler, "check_stop", check)


def moved_request_loses_seed(engine: Any) -> None:
    """A request that is moved into the row of a finished one goes on without its generator."""
    batch = runner_of(engine).input_batch

    def condense(original: Any) -> None:
        seeded = set(batch.generators)
        original()
        for row in set(batch.generators) - seeded:
            del batch.generators[row]

    around(batch, "condense", condense)


def n_answers_share_seed(engine: Any) -> None:
    """All n answers of a request with a seed get that very seed, and so are the same."""

    def parameters(original: Any, parent: Any, _: int) -> Any:
        return original(parent, 0)

    around(ParentRequest, "_get_child_sampling_params", parameters)


def _without_limits(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_without_limits(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        keyword: {name: _without_limits(each) for name, each in value.items()}
        if keyword in ("properties", "$defs", "definitions")
        else _without_limits(value)
        for keyword, value in schema.items()
        if keyword not in _LIMITS
    }


def schema_limits_dropped(engine: Any) -> None:
    """The grammar has a schema's keys and types, but not its enums, bounds, lengths or patterns."""

    def key(original: Any, parameters: Any) -> Any:
        kind, text = original(parameters)
        if kind == StructuredOutputOptions.JSON:
            text = json.dumps(_without_limits(json.loads(text)))
        return kind, text

    around(structured_request, "get_structured_output_key", key)


def random_key_never_advances(engine: Any) -> None:
    """Each request has a random key of its own, but gets the same noise from it at every step."""
    runner = runner_of(engine)
    keys: dict[str, int] = defaultdict(lambda: int(torch.randint(2**31, ())))

    def draw(original: Any, logits: Any, generators: Any, top_k: Any, top_p: Any) -> Any:
        rewound = {
            row: torch.Generator().manual_seed(
                generators[row].initial_seed() if row in generators else keys[name]
            )
            for row, name in enumerate(runner.input_batch.req_ids)
        }
        return original(logits, rewound, top_k, top_p)

    around(runner.sampler.topk_topp_sampler, "forward", draw)


def noise_from_bfloat16(engine: Any) -> None:
    """Gumbel noise is made of uniform numbers in bfloat16.

    It then never exceeds 5.6, so that unlikely tokens are drawn too rarely or not at all.
    """

    def draw(logits: Any, generators: Any, top_k: Any, top_p: Any) -> Any:
        uniform = torch.rand(logits.shape, dtype=torch.bfloat16)
        for row, generator in generators.items():
            uniform[row].uniform_(generator=generator)
        noise = -(-uniform.float().clamp(min=1e-10).log()).log()
        return (apply_top_k_top_p(logits, top_k, top_p) + noise).argmax(-1), None

    runner_of(engine).sampler.topk_topp_sampler.forward = draw


def rejected_draft_drawn_again(engine: Any) -> None:
    """The token that replaces a rejected draft may be that draft, which so gets a second chance."""

    def recover(original: Any, *arguments: Any) -> Any:
        longest, counts, ends, drafts, draft_probabilities, probabilities, *rest = arguments
        # The kernel leaves one token out of each draw, and the least likely one is not missed.
        unlikeliest = probabilities.argmin(-1).to(drafts.dtype)
        return original(
            longest, counts, ends, unlikeliest, draft_probabilities, probabilities, *rest
        )

    around(rejection_sampler, "sample_recovered_tokens", recover)


def drafts_escape_penalties(engine: Any) -> None:
    """Drafts are verified and replaced without the penalties. The other steps are right."""
    runner_of(engine).rejection_sampler.apply_penalties = lambda logits, *_: logits

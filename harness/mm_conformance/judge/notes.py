"""Writes the notes of a report: sentences that are worth knowing, but change no verdict."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from mm_conformance.cases.model import Case
from mm_conformance.judge.bias import common_bias, unproven_bias
from mm_conformance.judge.privacy import shown_message
from mm_conformance.judge.structure import first_token_seconds
from mm_conformance.judge.subject import Subject
from mm_conformance.protocol.precision import Storage
from mm_conformance.protocol.resizers import bicubic_for_lanczos
from mm_conformance.recording.attempts import answered_in
from mm_conformance.recording.entries import Answered, CaseEntry, Crash, ReferenceLoaded, Rescored
from mm_conformance.recording.file import Recording
from mm_conformance.results.case import CaseResult
from mm_conformance.settings.config import SELF_REFERENCE
from mm_conformance.settings.policy import WEAKNESSES


def excluded_note(ids: Sequence[str]) -> Iterator[str]:
    if ids:
        count = "1 case was" if len(ids) == 1 else f"{len(ids)} cases were"
        yield f"{count} excluded, and not run: {', '.join(ids)}."


def asset_notes(case: Case) -> Iterator[str]:
    return (f"{case.name_of(asset)}: {note}." for asset in case.assets for note in asset.notes)


def run_notes(recording: Recording) -> Iterator[str]:
    header, config = recording.header, recording.header.config
    yield from (*excluded_note(header.excluded), *header.notes)
    for loaded in recording.of_type(ReferenceLoaded):
        yield from loaded.info.notes
        if loaded.info.device != "cpu":
            yield f"The reference ran on {loaded.info.device}, and not on the CPU."
        if storage := loaded.facts.storage:
            yield _storage_note(storage)
        if loaded.facts.dated_template and header.date:
            yield f"The chat template prints the date. This run's is {header.date}."
    if config.reference == SELF_REFERENCE:
        yield "Embeddings were compared with the same engine on raw media, and with no reference."
    if config.shard:
        yield f"This is shard {config.shard}. Only `merge` gives the run's verdict."
    if config.lora:
        yield f"Both sides have the LoRA adapter {config.lora}."
    if config.layers:
        yield f"Both sides were cut to {config.layers} layers."
    for crash in recording.of_type(Crash):
        if crash.during == "shutdown":
            message = shown_message(crash.message, config, may_quote=crash.may_quote)
            yield f"{crash.target} crashed after its last answer: {message}."


def case_notes(case: Case, entries: Sequence[CaseEntry], subject: Subject) -> Iterator[str]:
    yield from asset_notes(case)
    if subject.facts and {"audio", "video"} <= set(subject.facts.modalities):
        for asset in case.assets:
            if asset.unheard_sound:
                yield (
                    f"{case.name_of(asset)}: its audio is left out. Add it as an asset with "
                    '"track": "audio".'
                )
    if subject.facts and (template := subject.facts.chat_template):
        for request in case.requests:
            names = list(request.chat_template_kwargs)
            if request.tools:
                names.append("tools")
            for name in names:
                if not re.search(rf"\b{re.escape(name)}\b", template):
                    yield f"The model's chat template does not read {name}, so that is not tested."
    yield from _end_token_notes(case, entries, subject)
    if case.samplings and subject.policy.check != "noise":
        yield "Only the noise check can judge sampled cases, so it did, in spite of --check."
    if subject.config.stress and any(each.n > 1 for each in case.samplings):
        yield "`stress` asks for each of a request's n answers by itself, so only `run` tests n."
    label, given = subject.target.label, None
    for entry in entries:
        if not isinstance(entry, Answered | Rescored) or entry.target != label:
            continue
        if isinstance(entry, Answered):
            given = entry.date
            if any(a.first_token_seconds and not first_token_seconds(a) for a in entry.answers):
                yield f"{label} gives impossible times for its first token, which are left out."
            continue
        for layers in filter(None, (scores.layers for own in entry.readings for scores in own)):
            yield (
                f"The layers of {label} could not all be compared: {layers.gap}."
                if layers.gap
                else f"The layers of {label} were compared, since its activations have 4 bits. "
                "In a batch, only linear modules with the reference's names and sizes are compared."
            )
        for dates in ({scores.date for scores in readings} for readings in entry.readings):
            if given not in dates and None not in dates and dates:
                yield f"{label} read its own clock, and was judged with its date, {dates.pop()}."


def _end_token_notes(case: Case, entries: Sequence[CaseEntry], subject: Subject) -> Iterator[str]:
    """Yield a note if the target goes on past an end token that only the tokenizer names.

    That is no fault, since transformers too stops only where the generation config says.
    """
    answered, facts = answered_in(entries, subject.target.label, 0), subject.facts
    if not answered or not facts:
        return
    omitted = {*facts.optional_end_ids} - {*facts.end_ids}
    for request, answer in zip(case.requests, answered.answers, strict=False):
        if not request.ignore_eos and (passed := omitted.intersection(answer.tokens[:-1])):
            yield (
                f"{subject.target.label} goes on past the tokenizer's end token, {min(passed)}, "
                "which the model's generation_config.json omits. Its users will get answers that "
                "do not end. Add that id to eos_token_id there."
            )


def first_answer_notes(case: Case, entries: Sequence[CaseEntry], label: str) -> Iterator[str]:
    """Yield a note if the engine's first answers after loading went to this skipped case.

    A skipped case is not scored, so a fault in those first answers would go unseen.
    """
    if any(isinstance(e, Answered) and e.target == label and e.is_first for e in entries):
        yield (
            f"{label} answered {case.id}, which the model does not take, so its first answers "
            "after loading could not be scored. It should refuse such requests; --lacks keeps them "
            "from it."
        )


def target_notes(subject: Subject, results: Sequence[CaseResult]) -> Iterator[str]:
    label, precision = subject.target.label, subject.precision
    yield from subject.info.notes if subject.info else ()
    if subject.target.is_loaded and subject.info and subject.info.lora and not subject.config.lora:
        yield (
            f"{label} has a LoRA adapter, and the reference has none. Unless `model` has the "
            "adapter merged in, name it with the setting `lora`."
        )
    if subject.info and (words := subject.info.declares):
        yield (
            f"{label} reports that it rounds as {' and '.join(words)} does, so the twin rounds in "
            "the same way."
        )
    if precision.fp8_kv or precision.tf32:
        yield "The twins for fp8-kv and tf32 are unproven: they have only met an emulation."
    if precision.split_sums:
        yield "The twin for split-sums is unproven: it has only met an emulation."
    if (
        subject.info
        and subject.facts
        and (kinds := bicubic_for_lanczos(subject.info, subject.facts))
    ):
        yield (
            f"{label}'s torchvision {subject.info.versions['torchvision']} has no Lanczos filter, "
            f"which the model asks for. So the reference scaled {' and '.join(sorted(kinds))} "
            "bicubic, as transformers then does."
        )
    if apart := [result.id for result in results if result.batched is False]:
        yield (
            f"On {label}, the requests of these cases never shared a batch, so they prove nothing "
            f"about batching: {first_few(apart)}."
        )
    noises = [noise for r in results if r.status == "pass" for noise in r.noise]
    tolerance = subject.policy.tolerance
    if (bias := unproven_bias(noises, tolerance)) and not common_bias(noises, tolerance):
        yield (
            f"{label}'s passing requests average {bias.mean:.2f} times the noise floor, and "
            f"{bias.requests} distinct ones are too few to tell a common bias (limit "
            f"{bias.limit:.2f}) from chance. Add more requests, including some on other media."
        )
    if subject.facts and subject.facts.rope_switch and subject.info and subject.info.may_fix_rope:
        yield (
            f"This model scales RoPE by the sequence's length. {label} may fix that scale for its "
            "whole context instead, so either way was accepted."
        )
    yield from _routing_notes(subject, results)
    yield from _pressure_notes(label, results)
    if idle := [r.id for r in results if r.depends_on_media is False and r.status == "pass"]:
        yield (
            f"On {label}, these cases would pass with blank media too, so they prove nothing about "
            f"how media is handled: {first_few(idle)}."
        )
    if unsteady := [result.id for result in results if result.deterministic is False]:
        yield f"{label} is not deterministic. Its attempts differ on {first_few(unsteady)}."
    if spiked := [r.id for r in results if r.spiked_requests and r.status == "pass"]:
        yield (
            f"On {label}, these cases prove little, since their answers are short and most steps "
            f"could be flipped routers: {first_few(spiked)}."
        )
    accepted = Counter(name for r in results if r.status == "pass" for name in r.weaknesses)
    del accepted["all-spikes"]
    for name, count in accepted.items():
        yield f"Accepted for {count} of {label}'s cases: {WEAKNESSES[name]}."


def _pressure_notes(label: str, results: Sequence[CaseResult]) -> Iterator[str]:
    pressed = [r for r in results if "pressure" in r.tags and r.timing]
    if preempted := [result.id for result in results if result.preempted]:
        yield f"{label} preempted requests in {first_few(preempted)}."
    elif pressed and all(result.preempted is None for result in pressed):
        yield f"{label} does not tell whether it preempted a request, so `pressure` may not have."
    elif pressed:
        yield (
            f"{label} preempted no request, so `pressure` has tested only batch sizes. Give it a "
            "KV pool of about 9,000 tokens, as with --engine-option num_gpu_blocks_override."
        )


def _routing_notes(subject: Subject, results: Sequence[CaseResult]) -> Iterator[str]:
    if not subject.facts or not subject.facts.experts:
        return
    label, judged = subject.target.label, [r for r in results if r.text is not None]
    ways = {
        "replayed": (
            f"{label} reports which experts it chose, and the reference replayed and judged that "
            "routing"
        ),
        "black-box": (
            f"{label} does not report which experts it chose, so near-ties of its routers were "
            "allowed for"
        ),
        None: "The reference cannot follow this model's routers, so a near-tie may fail a case",
    }
    for way, count in Counter(result.routing for result in judged).items():
        yield ways[way] + (f", in {count} of {len(judged)} cases." if count < len(judged) else ".")
    if any(result.has_unfit_routing for result in judged):
        experts = subject.facts.experts
        yield (
            f"The routing that {label} reports was not used. It needs a row for each token, and no "
            f"blank row. Each row needs {len(experts.layers)} layers, with {experts.active} "
            "different ids in each."
        )


def _storage_note(storage: Storage) -> str:
    rounded = []
    if storage.activation_bits:
        rounded.append(f"activations to {storage.activation_bits} bits")
    if storage.fp8_kv:
        rounded.append("the KV cache to FP8")
    twin = f", and the twin rounds {' and '.join(rounded)}" if rounded else ""
    return f"The model is stored as {storage.format}. The reference dequantises it{twin}."


def first_few(ids: Sequence[str]) -> str:
    """Join the first five ids with commas, and say how many more there are."""
    return ", ".join(ids[:5]) + (f" and {len(ids) - 5} more" if len(ids) > 5 else "")

"""Upgrades a recording of format 1 as it is opened. No other code knows that format.

The earliest recordings of format 1 have no manifest and no ranks in their scores. They also keep
the halts that `--resume` got past.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mm_conformance.protocol.codec import MalformedError
from mm_conformance.protocol.commands import ADAPTER_CLASS, ADAPTER_CODE, NAMED_BY
from mm_conformance.protocol.reference import KEPT_IDS
from mm_conformance.recording import FORMAT, manifest
from mm_conformance.recording.entries import (
    Answered,
    CaseEntry,
    Entry,
    Failure,
    Halt,
    Header,
    Planned,
    Probe,
    ReferenceLoaded,
    Rescored,
    RunEntry,
    Switched,
    TargetLoaded,
    Trial,
)
from mm_conformance.recording.manifest import Group, Groups, Manifest
from mm_conformance.recording.scores import BEST, CHOSEN, END, Scores
from mm_conformance.settings.config import SELF_REFERENCE

EntriesOf = Callable[[str], Sequence[CaseEntry]]
"""A function that returns a case's entries, given the case's id."""

# The English keys of format 1, as they were stored. The first pattern that matches counts.
_KINDS = {
    "the case": "case",
    "the choice of cases": "case-choice",
    "a case or its media": "case-content",
    "the cases' content": "first-case-content",
    "the list of targets": "target-list",
    "--reference self": "self-reference",
    "the model's files": "model-files",
    "the LoRA adapter's files": "lora-files",
    "the target's adapter": "adapters",
    "the reference that made the embeddings": "embedding-reference",
    "the reference's code in": "code",
    r"--(?P<item>[a-z-]+)": "setting",
    r"(?P<target>.+?)'s code in (?P<item>.+)": "code",
    r"(?P<target>.+?)'s file (?P<item>.+)": "file",
    r"(?P<target>.+)'s": "target-settings",
    r"(?P<target>.+)'s option": "options",
    r"(?P<target>.+)'s variable": "env",
    r"(?P<target>.+)'s inherited variable": "inherited-env",
    r"(?P<target>.+)'s setting": "placement",
    r"(?P<target>.+)'s loaded": "loaded",
    r"(?P<target>.+)'s loaded device": "device",
    r"(?P<target>.+)'s version of": "versions",
    r"(?P<target>.+)'s dequantised weights": "weights",
}
_SETTINGS = {"no-media": "embed_media", "reference-option": "reference_options"}
_NAMES = {
    "model files": "model_files",
    "kind of device": "device_kind",
    "the adapter": ADAPTER_CODE,
    "the class": ADAPTER_CLASS,
}
_MOMENTS = {"warming up": "warm-up", "the diagnosis": "diagnosis", "shutting down": "shutdown"}


def upgraded_fields(data: dict[str, Any]) -> dict[str, Any]:
    """Upgrade the fields of a raw line of format 1 that the current entry classes would reject."""
    data = {name: value for name, value in data.items() if (name, value) != ("manifest", None)}
    if isinstance(during := data.get("during"), str):
        data["during"] = _MOMENTS.get(during, during)
    return data


def upgraded_entry(entry: Entry) -> Entry:
    """Upgrade a parsed entry of format 1: key its manifest by ids, and add ranks to its scores.

    Missing ranks are estimated from the stored logprobs. A `TargetLoaded` that has no manifest gets
    one.
    """
    match entry:
        case TargetLoaded() if entry.manifest == Manifest():
            return replace(
                entry, manifest=manifest.of_engine(entry.target, entry.identity, entry.info)
            )
        case Header() | TargetLoaded() | ReferenceLoaded():
            parts = {part: _with_ids(groups) for part, groups in vars(entry.manifest).items()}
            return replace(entry, manifest=Manifest(**parts))
        case Rescored():
            readings = tuple(tuple(map(_with_ranks, each)) for each in entry.readings)
            return replace(entry, readings=readings)
        case Probe():
            return replace(entry, scores=tuple(map(_with_ranks, entry.scores)))
        case Trial() | Switched() if entry.scores:
            return replace(entry, scores=_with_ranks(entry.scores))
    return entry


def upgraded_run(entries: Sequence[RunEntry], entries_of: EntriesOf) -> Iterator[RunEntry]:
    """Yield the entries about the run as a whole, with the upgrades that need the whole recording.

    The header gets today's format number, and a digest of the release that wrote it. If the header
    has no manifest, one is built, and halts that `--resume` got past are dropped.
    """
    header = next(entry for entry in entries if isinstance(entry, Header))
    has_manifest = header.manifest != Manifest()
    for entry in entries:
        if isinstance(entry, Header):
            whole = header.manifest if has_manifest else _manifest_from(header, entries_of)
            release = header.version if has_manifest else f"{header.version} without a manifest"
            yield replace(header, format=FORMAT, manifest=manifest.of_release(release) | whole)
        elif (
            has_manifest
            or not isinstance(entry, Halt)
            or _halt_still_stands(entry, entries, entries_of)
        ):
            yield entry


def weights_in_cache(cache_folder: Path, name: str) -> Path:
    """Return the path in the cache at which the earliest recordings kept dequantised weights.

    `name` is the hash of the weights. The file need not exist.
    """
    return (cache_folder / "weights" / f"{Path(name).name}.npz").absolute()


def _with_ids(groups: Groups) -> Groups:
    upgraded = {}
    for words, digests in groups.items():
        group = _group_for(words)
        has_worded_names = group.kind in ("loaded", "code")
        upgraded[group.key] = {
            _id_for(name) if has_worded_names else name: value for name, value in digests.items()
        }
    return upgraded


def _group_for(words: str) -> Group:
    for pattern, kind in _KINDS.items():
        if match := re.fullmatch(pattern, words, re.DOTALL):
            target, item = (match.groupdict().get(name, "") for name in ("target", "item"))
            if kind == "setting":
                return Group(kind, item=_SETTINGS.get(item, item.replace("-", "_")))
            return Group(kind, "" if target == "the reference" else target, _id_for(item))
    raise MalformedError(f"the manifest has an unknown key, {words!r:.60}")


def _id_for(name: str) -> str:
    if match := re.fullmatch("that (.+) names", name):
        return NAMED_BY + match[1]
    return _NAMES.get(name, name)


def _manifest_from(header: Header, entries_of: EntriesOf) -> Manifest:
    """Build a manifest for a recording that has none, from its header and its cases."""
    firsts = (entry for case_id in header.planned for entry in entries_of(case_id)[:1])
    cases = [entry.content for entry in firsts if isinstance(entry, Planned)]
    return (
        manifest.of_settings(header.config)
        | manifest.of_selection(header.selected, None)
        # This digest was made of fewer fields, so it is compared only with others of its kind.
        | Manifest(cases={"first-case-content": {"": header.cases_digest}})
        | (manifest.of_cases(cases) if len(cases) == len(header.planned) else Manifest())
        | manifest.of_model(header.model_identity)
        | manifest.of_adapters(header.adapters_digest)
    )


def _halt_still_stands(halt: Halt, run: Sequence[RunEntry], entries_of: EntriesOf) -> bool:
    """Return whether the recording still lacks a result for the target that halted.

    For a halt of the reference, any target counts. If no result is missing, `--resume` has got past
    the halt. `run` has the entries about the run as a whole.
    """
    header = next(entry for entry in run if isinstance(entry, Header))
    facts = next((entry.facts for entry in run if isinstance(entry, ReferenceLoaded)), None)
    config = header.config
    result = Answered if config.reference == SELF_REFERENCE else Rescored
    for case_id in header.planned:
        entries = entries_of(case_id)
        if not entries or not isinstance(entries[0], Planned):
            return True
        needed = entries[0].content.modalities or {"text"}
        for target in config.targets:
            is_skipped = needed & {*target.lacks} or (facts and needed - {*facts.modalities})
            if is_skipped or halt.target not in (None, target.label):
                continue
            ended = (each for each in entries if isinstance(each, result | Failure))
            if len({each.attempt for each in ended if each.target == target.label}) < config.repeat:
                return True
    return False


def _with_ranks(scores: Scores) -> Scores:
    rows = len(scores.ids)
    if scores.ranks or scores.ids.shape[1] < BEST.stop:
        return scores
    columns = (END if row == rows - 1 else CHOSEN for row in range(rows))
    return replace(scores, ranks=tuple(_worst_rank(scores, *place) for place in enumerate(columns)))


def _worst_rank(scores: Scores, row: int, column: int) -> int:
    """Return how many tokens the reference may rank above this cell's token, capped at `KEPT_IDS`.

    The scores list only a few tokens for each step. So unless the token is among the best five, the
    count includes as many unlisted tokens as the remaining probability has room for.
    """
    logprobs = dict(zip(scores.ids[row].tolist(), scores.reference[row], strict=True))
    own = scores.reference[row, column]
    above = sum(logprob > own for logprob in logprobs.values())
    if not own >= scores.reference[row, BEST].min():
        # Any unlisted token that ranks higher takes at least this token's probability.
        with np.errstate(all="ignore"):
            unlisted = max(0.0, 1 - np.exp(list(logprobs.values())).sum())
            above += np.nan_to_num(np.floor(unlisted / np.exp(own)))
    return int(min(above, KEPT_IDS))

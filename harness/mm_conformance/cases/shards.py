"""Divides the cases of a run among its shards, which are parts that separate jobs can run."""

import re
from collections.abc import Sequence

from mm_conformance.cases.filling import LONGEST_CONTEXT
from mm_conformance.cases.model import REST, Case
from mm_conformance.errors import InputError
from mm_conformance.settings.config import Config


def parse_shard(text: str) -> tuple[int, int]:
    """Parse the `I/N` of --shard into the shard's number, from 1, and the number of shards."""
    match = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"--shard: {text!r} is not I/N with I from 1 to N. Write it as 2/4.")
    return int(match[1]), int(match[2])


def cases_of_shard(cases: Sequence[Case], config: Config) -> list[Case]:
    """Return the cases that belong to the config's shard, or all cases if it has no shard.

    Raise `InputError` if there are more shards than cases, unless the config is for one of several
    models.
    """
    count = parse_shard(config.shard)[1] if config.shard else 0
    if count > len(cases) and not config.name:
        raise InputError(f"--shard: {count} shards for {len(cases)} cases. Use fewer.")
    return shard(cases, config.shard)


def shard(cases: Sequence[Case], text: str | None) -> list[Case]:
    """Return the cases of the shard that `text` names as `I/N`, or all cases if `text` is None.

    The cases are dealt out costliest first, so that the shards get about the same number of cases
    and about the same work. The result keeps the order of `cases`.
    """
    if text is None:
        return list(cases)
    index, count = parse_shard(text)
    by_cost = sorted(cases, key=lambda case: (-cost(case), case.id))
    turns = [*range(1, count + 1), *range(count, 0, -1)]
    mine = {case.id for n, case in enumerate(by_cost) if turns[n % len(turns)] == index}
    return [case for case in cases if case.id in mine]


def cost(case: Case) -> int:
    """Estimate the work of running a case, in units of about one generated token.

    The estimate counts the longest answers allowed, the media, and any made-up text in the prompts.
    """
    pictures = sum(a.num_frames or 1 for request in case.requests for a in request.assets)
    sizes = (filler.size for request in case.requests for filler in request.fillers)
    filled = sum(s if isinstance(s, int) else LONGEST_CONTEXT for s in sizes if s != REST)
    lengths = filter(None, (request.length for request in case.requests))
    filled += sum(LONGEST_CONTEXT if each.of == "window" else each.tokens for each in lengths)
    answers = sum(request.max_tokens for request in case.requests)
    return answers + 32 * pictures * case.tiles**2 + filled // 16

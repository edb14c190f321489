"""Makes the text of summary.md.

Text from users and models is set as code, so that GitHub links nothing.
"""

from collections.abc import Iterable, Iterator

from mm_conformance.reports.details import details
from mm_conformance.reports.escape import code_block, code_span, shorten
from mm_conformance.reports.facts import facts_of
from mm_conformance.reports.opening import opening, remarks
from mm_conformance.results.case import CaseResult
from mm_conformance.results.run import Results

_TITLES = {"pass": "✅ conforms", "fail": "❌ does not conform", "error": "⚠️ could not be judged"}
# The sizes that the sections may have. Together they are well under a job summary's limit of 1 MiB.
_REMARK_BYTES, _DETAIL_BYTES, _TABLE_BYTES = 60_000, 300_000, 300_000
_MOST_DETAILS = 25
_LONGEST = 8000


def summary(results: Results) -> str:
    bad = [case for case in results.cases if case.is_red and case.finished]
    bad += results.biased
    title = (
        "⏳ one shard, and no verdict yet" if results.is_no_verdict else _TITLES[results.verdict]
    )
    blocks = [
        f"## mm-conformance: {title}" + (f": {_span(results.reason)}" if results.reason else "")
    ]
    if start := opening(results):
        blocks.append(_span(start.where))
        blocks.append(f"Repeat: {code_span(start.repeat)}" if start.repeat else "")
    blocks.append(_span(results.headline.replace(f": {results.reason} (", " (")))
    blocks += [f"⚠️ {_span(caution)}" for caution in results.cautions[:20]]
    blocks.append(_bullets([remark.text for remark in remarks(results)[1:]], "findings"))
    blocks += [code_block(p.log_tail) for p in results.problems[:5] if p.log_tail]
    facts = list(facts_of(results))[:50]
    blocks.append("\n".join(f"- {_span(f'{title}: {text}')}" for title, text in facts))
    if bad:
        shown = (_details(case) for case in _one_of_each_first(bad)[:_MOST_DETAILS])
        blocks += [
            "### What went wrong",
            "\n\n".join(_within_budget(shown, len(bad), _DETAIL_BYTES)),
        ]
    if results.notes:
        blocks += ["### Notes", _bullets(results.notes, "notes")]
    if results.excluded:
        blocks += ["### Excluded", _bullets(results.excluded, "cases")]
    if results.cases:
        blocks += ["### Cases", _table(results)]
        spent = ", ".join(f"{phase} {seconds:.1f} s" for phase, seconds in results.seconds.items())
        blocks.append(f"Time: {spent}.")
    return "\n\n".join(filter(None, blocks)) + "\n"


def _one_of_each_first(cases: list[CaseResult]) -> list[CaseResult]:
    """Move the first case of each kind of failure to the front, so that no kind is crowded out."""
    firsts = {case.failure: case for case in reversed(cases)}
    leaders = set(map(id, firsts.values()))
    return sorted(cases, key=lambda case: id(case) not in leaders)


def _details(case: CaseResult) -> str:
    title = f"#### {case.status}: {_span(case.id)} on {_span(case.target)}"
    return f"{title}\n\n{code_block(shorten(details(case), _LONGEST))}"


def _table(results: Results) -> str:
    ordered = sorted(results.cases, key=lambda case: not case.is_red)
    head = [
        "| Case | Target | Status | Error / floor | Limit | Seconds | First token | Tokens/s "
        "| Reason |",
        "| --- | --- | --- | --: | --: | --: | --: | --: | --- |",
    ]
    return "\n".join([*head, *_within_budget(map(_row, ordered), len(ordered), _TABLE_BYTES)])


def _row(case: CaseResult) -> str:
    figure, timing = case.figure, case.timing
    numbers = (
        (timing.seconds, timing.first_token_seconds, timing.tokens_per_second)
        if timing
        else (None,) * 3
    )
    cells = [
        *(code_span(shorten(text, 200), in_table=True) for text in (case.id, case.target)),
        case.status,
        *(figure.spelt if figure else ("", "")),
        *("" if number is None else f"{number:.3g}" for number in numbers),
        code_span(shorten(case.reason, 160), in_table=True) if case.reason else "",
    ]
    return f"| {' | '.join(cells)} |"


def _bullets(texts: list[str] | tuple[str, ...], what: str) -> str:
    return "\n".join(
        _within_budget((f"- {_span(t)}" for t in texts), len(texts), _REMARK_BYTES, what)
    )


def _within_budget(
    parts: Iterable[str], total: int, budget: int, what: str = "cases"
) -> Iterator[str]:
    """Yield parts until `budget` bytes are used up, and then say how many of `total` are missing.

    `what` is the plural noun by which that last line calls the parts.
    """
    shown = 0
    for part in parts:
        budget -= len(part.encode(errors="replace"))
        if budget < 0:
            break
        shown += 1
        yield part
    if shown < total:
        yield f"\n{total - shown} more {what} are not shown here. `results.json` has them all."


def _span(text: str) -> str:
    return code_span(shorten(text, 2000))

"""Writes calibration.md, a page that a user can paste into a bug report.

The page quotes no error message, since a message could hold a path or a secret.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from mm_conformance.calibrate.measures import AnswerDifferences
from mm_conformance.calibrate.outcome import Calibration, Sweep, exit_code_of
from mm_conformance.judge.bias import HONEST_RATIO
from mm_conformance.reports.escape import code_span
from mm_conformance.version import VERSION

FILE_NAME = "calibration.md"

_HEADLINES = {0: "the verdict holds here", 1: "the verdict does not hold here"}
_CHECKS = {
    "error": "the answer's error",
    "step": "one step's error",
    "offset": "the error without centring",
    "choice": "the chosen token",
    "omission": "a token left out",
}


def page(calibrations: Sequence[Calibration]) -> str:
    headline = _HEADLINES.get(exit_code_of(list(calibrations)), "not shown either way")
    lines = [
        f"# Calibration: {headline}",
        "",
        f"By mm-conformance {VERSION}. No limit was changed.",
    ]
    return "\n".join([*lines, *(line for each in calibrations for line in _section(each))]) + "\n"


def _section(calibration: Calibration) -> Iterator[str]:
    target, measures = calibration.target, calibration.measures
    is_on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", calibration.model)
    model = (
        "a local model"
        if not is_on_hub or Path(calibration.model).exists()
        else _cell(calibration.model)
    )
    engine = "a plugin" if ":" in target.engine_name else _name(target.engine_name)
    yield from ("", f"## {model} on {engine}", "", f"**{calibration.conclusion.capitalize()}.**")
    yield from ("", "| | |", "| --- | --- |")
    rows = {}
    if info := measures.info:
        rows["Device and precision"] = _names([info.device, info.dtype, *target.declare])
        rows["Versions"] = _names([f"{name} {version}" for name, version in info.versions.items()])
    rows["Options and variables, without their values"] = _names([*target.options, *target.env])
    rows["Weak evidence"] = _names(
        sorted({w for c in calibration.healthy.cases for w in c.weaknesses})
    )
    rows["Healthy cases"] = ", ".join(
        f"{n} {s}" for s, n in calibration.healthy.counts.items() if n
    )
    if measures.ratio:
        rows["Mean error over the noise floor"] = (
            f"{measures.ratio:.2f}; a mean that is clearly above {HONEST_RATIO} fails as a common "
            "bias"
        )
    for check, share in measures.nearness.items():
        rows[f"Nearest to the limit for {_CHECKS[check]}"] = f"{share:.0%} of it"
    rows["When repeated"] = _change(measures.repeated)
    apart = " (the engine did not batch them)" if measures.shared_a_batch is False else ""
    rows["In a batch"] = _change(measures.batched) + apart
    rows |= {f"Smallest fault caught: {s.fault}": _smallest(s) for s in calibration.sweeps}
    yield from (f"| {title} | {text} |" for title, text in rows.items() if text)


def _change(change: AnswerDifferences) -> str:
    if not change.pairs:
        return ""
    if change.largest_logprob_gap is None:
        return f"{change.other_tokens} of {change.pairs} answers have other tokens"
    if not change.other_tokens and not change.largest_logprob_gap:
        return "the same answers, bit for bit"
    return (
        f"{change.other_tokens} of {change.pairs} answers have other tokens; "
        f"logprobs move by up to {change.largest_logprob_gap:.2g}"
    )


def _smallest(sweep: Sweep) -> str:
    """Word the weakest planted fault that was caught, and how the next weaker one fared.

    An example is "by 10%; 5% passed".
    """
    caught = "none" if not sweep.smallest_caught else f"by {sweep.smallest_caught:.0%}"
    last, results = [run for run in sweep.runs if run[0]][-1]
    endings = {"pass": f"{last:.0%} passed", "error": f"{last:.0%} could not be judged"}
    return f"{caught}; {endings.get(results.verdict, 'no smaller one was tried')}"


def _names(names: Sequence[str]) -> str:
    return ", ".join(map(_name, names))


def _name(text: str) -> str:
    """Format a name or a version for a table cell, cut off at the first word with a slash in it.

    An engine may put the path of its build into its version.
    """
    return _cell(re.sub(r"(?s)\S*[/\\].*", "…", text))


def _cell(text: str) -> str:
    return code_span(text, in_table=True)

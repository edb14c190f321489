"""Turns one judged answer into the data from which report.html draws it, step by step."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mm_conformance.judge import noise
from mm_conformance.judge.request import Judgement, figure_of
from mm_conformance.judge.subject import Standard
from mm_conformance.protocol.engine import FEWEST_LOGPROBS
from mm_conformance.recording.scores import BEST, BEST_COUNT, TOP
from mm_conformance.reports.escape import shorten, visible
from mm_conformance.reports.html.prose import code_apart

_LONGEST_PIECE = 200


def answer_data(judgement: Judgement, standard: Standard) -> dict[str, Any]:
    """Return the JSON data with which report.html shows an answer's tokens, errors and logprobs.

    `standard` has the policy and the precision that the answer is held to. Each token is an index
    into the result's list `pieces`, which holds the tokens' texts. Logprobs are in thousandths, and
    a number that is not finite is None.
    """
    answer, scores, steps = judgement.answer, judgement.scores, judgement.steps
    count = len(answer.tokens)
    numbers: dict[int, int] = {}

    def numbered(ids: list[int]) -> list[int]:
        return [numbers.setdefault(token, len(numbers)) for token in ids]

    def table(ids: NDArray[Any], *logprobs: NDArray[Any]) -> list[Any]:
        return [[numbered(row) for row in ids.tolist()], *map(_thousandths, logprobs)]

    has_error = answer.top_k >= FEWEST_LOGPROBS
    errors = steps.error if has_error else steps.gap
    floors = noise.step_floors(steps, judgement.bound)
    data: dict[str, Any] = {
        "tokens": numbered(list(answer.tokens)),
        "measure": "error" if has_error else "gap",
        "errors": [*map(number, errors.tolist())],
        "floors": [*map(number, floors.tolist())],
        # The script does not divide the two rounded lists, or it could disagree with a flaw's text.
        "ratios": [round(r, 1) if abs(r) < 1e300 else None for r in (errors / floors).tolist()],
        "figure": str(figure_of(judgement, standard) or ""),
        "flaws": [
            [flaw.step and min(flaw.step, count), code_apart(visible(flaw.text))]
            for flaw in (*judgement.flaws, *judgement.sampler_flaws)
        ],
        "reference": table(scores.ids[:, BEST], scores.reference[:, BEST]),
        "referenceText": scores.reference_text and visible(scores.reference_text),
    }
    if answer.top_k:
        order = np.argsort(-answer.top_logprobs, axis=1, kind="stable")[:, :BEST_COUNT]
        tables = answer.top_ids, answer.top_logprobs, scores.reference[:count, TOP]
        data["target"] = table(*(np.take_along_axis(each, order, 1) for each in tables))
    data["pieces"] = [visible(shorten(scores.piece(token), _LONGEST_PIECE)) for token in numbers]
    return data


def number(value: float) -> float | None:
    """Round to three significant digits. Return None for NaN, or a magnitude of 1e300 or more."""
    return float(f"{value:.3g}") if abs(value) < 1e300 else None


def _thousandths(table: NDArray[Any]) -> Any:
    """Return a table of logprobs as lists of whole thousandths, which keep the JSON short.

    A value becomes None if it is NaN, or if its magnitude is 1e9 or more.
    """
    usable = np.abs(table) < 1e9
    whole = np.rint(np.where(usable, table, 0) * 1000).astype(np.int64)
    return (whole if usable.all() else np.where(usable, whole, np.array(None))).tolist()

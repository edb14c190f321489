"""The outline that a results.json must have before it is migrated and made a `Results`.

The file may come from a stranger's pull request. Only the fields that the migration and the reader
look into are named here. All others are checked against the classes in results/.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from mm_conformance.results.statuses import Status, Verdict

_Positive = Annotated[float, Field(ge=1e-12, le=1e12)]
_Error = Annotated[float, Field(ge=0, le=1e12)]


class _Checks(BaseModel):
    checks: dict[str, str] = {}
    not_run: dict[str, str] = {}


class _Case(_Checks):
    id: str
    status: Status
    target: str | None = None
    model: str | None = None
    noise: list[tuple[_Error, _Positive, _Positive, str]] = []


class _Finding(BaseModel):
    text: str | None
    target: str | None = None
    cases: list[str] = []


class ResultsOutline(BaseModel):
    """The fields that a results.json must have in the right shape before any more of it is read."""

    format: Literal[1]
    verdict: Verdict
    cases: list[_Case]
    findings: list[_Finding] = []
    problems: list[str] = []
    problem_scopes: list[dict[str, Any]] = []
    run_checks: dict[str, _Checks] = {}
    settings: dict[str, str] = {}
    notes: list[str] = []

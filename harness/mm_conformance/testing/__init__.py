"""Checks for a team's own tests: of an engine's answers, and of an adapter's contract."""

from mm_conformance.testing.conformance import ConformanceWarning, assert_conforms
from mm_conformance.testing.contract import check_engine

__all__ = ["ConformanceWarning", "assert_conforms", "check_engine"]

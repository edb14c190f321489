"""Shrinking, against faults that are plain functions of a schedule."""

import pytest

from mm_conformance.judge.serving.outcomes import allowance
from mm_conformance.protocol.serving import Arrival, Burst
from mm_conformance.run.stress.shrinking import Shrinker

CROWD = tuple(Arrival("c", n, at=n // 4, logprobs=n != 5, salt=0) for n in range(20))
SCHEDULE = (
    Burst(CROWD[:3], idle=2.0),
    Burst((*CROWD, Arrival("long", cancel=3, salt=0))),
    Burst(CROWD[:7]),
)


def arrivals(schedule):
    return [arrival for burst in schedule for arrival in burst.arrivals]


@pytest.mark.parametrize(
    ("fails", "size", "needs"),
    [
        (lambda s: any(len(b.arrivals) >= 9 for b in s), 9, ["together"]),
        (lambda s: any(a.cancel is not None for a in arrivals(s)[:-1]), 2, ["cancel"]),
        (lambda s: any(a.cancel == 3 for a in arrivals(s)), 1, ["cancel", "late-cancel"]),
        (lambda s: any(b.idle for b in s), 1, ["idle"]),
        (lambda s: any(not a.logprobs for a in arrivals(s)), 1, ["no-logprobs"]),
        (lambda s: any(a.at for a in arrivals(s)), 2, ["together", "late"]),
        (lambda s: any(a.request == 17 for a in arrivals(s)), 1, ["prompt"]),
        (lambda s: len({a.salt for a in arrivals(s)}) < len(arrivals(s)), 2, ["shared"]),
    ],
)
def test_it_keeps_only_what_the_fault_needs(fails, size, needs):
    shrinker = Shrinker(SCHEDULE, fails, Arrival("plain"))
    shrinker.shrink()
    assert fails(shrinker.schedule)
    assert (len(arrivals(shrinker.schedule)), shrinker.needs) == (size, needs)


def test_only_a_long_run_gets_wider_limits_and_only_a_little():
    assert allowance(12, 100) == pytest.approx(1)
    assert 1.05 < allowance(12, 1000) < allowance(12, 10_000) < 1.2 < allowance(1, 10_000)

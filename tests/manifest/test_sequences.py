"""The quick form of `python -m benchmarks.sequences`."""

import pytest

from testbed.sequences.machine import Machine
from testbed.sequences.world import SERVERS, SWITCHES, State

pytestmark = pytest.mark.lengthy


@pytest.mark.parametrize("seed", [0, 1])
def test_no_sequence_disagrees_with_the_oracles(tmp_path, seed):
    machine = Machine(tmp_path, seed).walk(30)
    assert machine.wrong == [], machine.history
    assert {0, 1} <= set(machine.codes)


def test_every_edit_but_two_turns_a_fresh_run_red(tmp_path):
    machine = Machine(tmp_path, seed=0)
    green = [name for name in SWITCHES if machine.oracle(State(**{name: True})) != "fail"]
    assert (machine.oracle(State()), green) == ("pass", ["int8", "loose"])
    assert machine.oracle(State(noisy=True, loose=True)) == "pass"
    assert machine.oracle(State(noisy=True, int8=True)) == "fail"


def test_every_unseen_fault_turns_a_fresh_run_red_unless_it_is_known(tmp_path):
    oracle = Machine(tmp_path, seed=0).oracle
    assert "pass" not in [oracle(State(server=s, models=s == "model-b")) for s in SERVERS]
    assert oracle(State(server="birch", known=True, jsonl=True)) == "pass"
    assert oracle(State(server="crash", known_crash=True)) == "pass"

"""The quick form of `python -m benchmarks.sequences`."""

from tests.manifest.sequences import SWITCHES, Machine, State


def test_no_sequence_disagrees_with_a_fresh_run(tmp_path):
    machine = Machine(tmp_path, seed=0).walk(60)
    assert machine.wrong == []
    assert {0, 1, 2} <= set(machine.codes)


def test_every_edit_but_two_turns_a_fresh_run_red(tmp_path):
    machine = Machine(tmp_path, seed=0)
    green = [name for name in SWITCHES if machine.oracle(State(**{name: True})) != "fail"]
    assert (machine.oracle(State()), green) == ("pass", ["int8", "loose"])
    assert machine.oracle(State(noisy=True, loose=True)) == "pass"
    assert machine.oracle(State(noisy=True, int8=True)) == "fail"

"""How a sweep reads a weight for several passes."""

import pytest
import torch

from mm_conformance.reference.sweep import WeightSweep, for_each_block
from mm_conformance.reference.weights import Recipe, Weight

SHAPE = 4096, 4096


def sweep_through(rows, **recipe):
    """Run two passes that each list the rows that they were given of one weight."""
    weight = Weight(SHAPE, torch.float32, Recipe("weight", "weight", rows, **recipe))

    def one_pass():
        given = []
        for_each_block(weight, lambda block, _: given.append(block[:, 0]), in_language_model=True)
        return torch.cat(given).tolist()

    return WeightSweep(1).run([one_pass, one_pass])


def numbered(rows):
    return torch.arange(rows.start, rows.stop).float()[:, None].expand(-1, SHAPE[1])


@pytest.mark.parametrize(("reads_by_row", "count"), [(True, 8), (False, 1)])
def test_a_weight_that_may_be_read_whole_each_time_is_read_in_few_parts(reads_by_row, count):
    readings = []
    outcomes = sweep_through(
        lambda rows: readings.append(rows) or numbered(rows), reads_by_row=reads_by_row
    )
    assert [each.result() for each in outcomes] == [list(range(SHAPE[0]))] * 2
    assert len(readings) == count


def test_a_reading_that_fails_halfway_fails_every_pass_that_waited_for_it():
    errors = [OSError("the disk is away")]

    def rows(wanted):
        if wanted.start and errors:
            raise errors.pop()
        return numbered(wanted)

    outcomes = sweep_through(rows, reads_by_row=True)
    assert [type(each.exception()) for each in outcomes] == [OSError] * 2

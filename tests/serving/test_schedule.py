"""The schedule that is drawn from a seed, and its file."""

import json
from collections import Counter

import pytest

from mm_conformance import Config, InputError, load_cases
from mm_conformance.cases.schedule_file import file_name, read_schedule, schedule_json
from mm_conformance.cases.scheduling import BUNDLED, LENGTHS, LONG, draw_schedule
from mm_conformance.protocol.serving import AT_ONCE, Arrival, Burst


@pytest.fixture(scope="module")
def cases():
    return load_cases(Config(stress=True))


@pytest.mark.parametrize("seed", range(5))
def test_the_default_schedule_has_every_condition(cases, seed):
    bursts = list(draw_schedule(cases, 1000, 32, seed, chunk=4096))
    arrivals = [arrival for burst in bursts for arrival in burst.arrivals]
    plain = [
        b for b in bursts if all(a.logprobs and not a.at and a.cancel is None for a in b.arrivals)
    ]
    alone = [b.arrivals[0] for b in plain if len(b.arrivals) == 1]
    assert len(arrivals) == 1000
    assert {len(burst.arrivals) for burst in plain} == set(range(1, 33))
    assert {a.request for a in alone if a.case == LENGTHS and a.salt} == set(range(128))
    assert {AT_ONCE, 0, 1} <= {arrival.cancel for arrival in arrivals}
    assert {arrival.case for arrival in arrivals} == {case.id for case in cases}
    assert any(arrival.at for arrival in arrivals)
    assert any(burst.idle > 2 for burst in bursts)
    assert any(len(b.arrivals) > 8 and not any(a.logprobs for a in b.arrivals) for b in bursts)
    sharing = [b.arrivals for b in bursts if len({(a.case, a.salt) for a in b.arrivals}) == 1]
    assert any(len(each) == 32 and each[0].case == "serving/prefixes" for each in sharing)
    assert {(0, None), (3, None), (None, 2)} <= {tuple(a.cancel for a in each) for each in sharing}
    # Seven long prompts are more than a chunk, and six are less.
    assert any([(a.case, a.cancel) for a in b.arrivals] == [(LONG, 0)] * 7 for b in bursts)


def test_a_seed_gives_one_schedule_which_a_longer_one_begins_with(cases):
    short, long, other = (
        list(draw_schedule(cases, count, 32, seed))
        for count, seed in ((500, 1), (3000, 1), (500, 2))
    )
    assert short[:-1] == long[: len(short) - 1]
    assert short != other


@pytest.mark.parametrize("concurrency", [1, 2, 3, 200])
def test_no_burst_exceeds_the_concurrency(cases, concurrency):
    sizes = Counter(len(b.arrivals) for b in draw_schedule(cases, 700, concurrency, 0, 8192))
    assert (min(sizes), max(sizes)) == (1, concurrency)


def test_the_added_cases_are_known_by_their_ids():
    assert {case.id for case in load_cases(Config(cases=("@serving",)))} == set(BUNDLED)


def test_only_the_media_of_the_users_cases_is_added(cases):
    assert {case.id for case in cases if case.id.startswith("serving/")} == {
        *(LENGTHS, LONG, "serving/prefixes", "serving/pictures")
    }


def test_a_saved_schedule_reads_back_the_same(cases, tmp_path):
    bursts = tuple(draw_schedule(cases, 1000, 32, 0))
    (path := tmp_path / file_name(bursts)).write_text(schedule_json(bursts))
    assert read_schedule(str(path)) == bursts
    (tmp_path / "case.json").write_text('{"prompt": "Hi"}')
    assert [case.id for case in load_cases(Config(cases=(str(tmp_path),)))] == ["case"]


def test_a_typed_schedule_may_have_comments_and_quoted_numbers(tmp_path):
    (path := tmp_path / "typed.json").write_text(
        '\ufeff{"bursts": [ // one\n'
        '{"idle": "1", "arrivals": [{"case": "a", "cancel": "2", "at": 3},]}]}'
    )
    assert read_schedule(str(path)) == (Burst((Arrival("a", at=3, cancel=2),), 1.0),)


@pytest.mark.parametrize(
    ("arrival", "message"),
    [
        ({"case": "a", "cancel": "soon"}, r"arrivals\[0\].cancel: .* or at-once"),
        ({"case": "a", "logprob": False}, "Did you mean 'logprobs'"),
        ({"request": 1}, "'case' is a required property"),
    ],
)
def test_a_bad_schedule_names_its_field(tmp_path, arrival, message):
    (path := tmp_path / "bad.json").write_text(json.dumps({"bursts": [{"arrivals": [arrival]}]}))
    with pytest.raises(InputError, match=message):
        read_schedule(str(path))


@pytest.mark.parametrize("seed", range(5))
def test_the_first_request_comes_again_with_no_help_from_a_cache(cases, seed):
    first, *later = (a for burst in draw_schedule(cases, 1000, 32, seed) for a in burst.arrivals)
    salts = {each.salt for each in later if each.key == first.key}
    assert salts
    assert first.salt not in salts


def test_a_short_shard_with_no_case_of_the_user_repeats_its_first_request_too(cases):
    bundled = [case for case in cases if case.id in BUNDLED]
    first, again, *_ = (a for burst in draw_schedule(bundled, 2, 32, 0) for a in burst.arrivals)
    assert again.key == first.key
    assert again.salt != first.salt

"""Encoder outputs and prefixes are kept on disk, and are found again only where they still hold."""

from dataclasses import replace

import numpy as np
import pytest

from mm_conformance.engines import Setup
from mm_conformance.protocol.precision import Precision
from mm_conformance.protocol.reference import Job, Mistake
from mm_conformance.reference import forward
from mm_conformance.reference.transformers import TransformersReference
from mm_conformance.storage.cache import Cache
from testbed import miniatures
from testbed.components import WHISPER
from tests.reference.test_plain_pass import IDS, TOKENS, assert_plain, query


def scoring(model, cache, key="key"):
    """Gives a function from a job to its logprobs, and whether the encoder ran for it."""
    reference, runs = TransformersReference(Setup(str(model), keeps_in=(str(cache), key))), []
    ends = ("tower", "visual", "encoder.layer_norm")
    encoder = next(m for name, m in reference.model.named_modules() if name.endswith(ends))
    encoder.register_forward_hook(lambda *_: runs.append(1))

    def score(job):
        runs.clear()
        return reference.score(job, IDS).logprobs, bool(runs)

    return score


@pytest.mark.real
@pytest.mark.parametrize(
    ("build", "file"),
    [
        (miniatures.llava_next, "coffee.jpg"),
        (miniatures.qwen2_vl, "ball.mp4"),
        (lambda _: WHISPER, "weather-16k.wav"),
    ],
)
def test_another_process_finds_it_and_scores_the_same(tmp_path, build, file):
    model, cache = build(tmp_path / "model"), tmp_path / "cache"
    first, second, another = (scoring(model, cache, key) for key in ("key", "key", "other"))
    for precision in (Precision(), Precision("bfloat16")):
        job = Job(query("What is it?", file), TOKENS, precision)
        (computed, was_encoded), (found, was_again) = first(job), second(job)
        assert (was_encoded, was_again) == (True, False)
        assert np.array_equal(computed, found)
    assert another(job)[1]


@pytest.mark.real
def test_nothing_is_kept_once_the_weights_have_changed(tmp_path):
    model = miniatures.llava(tmp_path / "model")
    score = scoring(model, tmp_path / "cache")
    (model / "model.safetensors").touch()
    score(Job(query("What is it?", "coffee.jpg"), TOKENS))
    assert not (tmp_path / "cache").exists()


def test_bulky_entries_do_not_crowd_out_older_scores(tmp_path):
    cache = Cache(tmp_path, 1)
    cache.put("score", {"values": np.zeros(400_000, np.uint8)})
    for key in "abcdef":
        cache.put(key, {"values": np.zeros(200_000, np.uint8)}, "bulky")
    cache.prune()
    assert cache.get("score")
    assert sum(bool(cache.get(key, "bulky")) for key in "abcdef") == 2


def test_spare_entries_get_a_quarter_at_most_and_only_what_is_left(tmp_path):
    cache = Cache(tmp_path, 1)

    def spare_after_pruning():
        for key in "abcdef":
            cache.put(key, {"values": np.zeros(100_000, np.uint8)}, "spare")
        cache.prune()
        return sum(bool(cache.get(key, "spare")) for key in "abcdef")

    assert spare_after_pruning() == 2
    cache.put("score", {"values": np.zeros(900_000, np.uint8)})
    assert spare_after_pruning() == 1
    assert cache.get("score")


@pytest.fixture
def prefixes(tmp_path, monkeypatch):
    """Give a function that starts a reference, and the list of the prefixes that were computed."""
    model, computed = miniatures.llava(tmp_path / "model"), []

    def noting(*arguments, compute=forward.prefix_cache):
        computed.append(1)
        return compute(*arguments)

    def start(**more):
        setup = Setup(str(model), keeps_in=(str(tmp_path / "cache"), "key"), spare_bytes=1 << 30)
        reference = TransformersReference(replace(setup, **more))
        reference._shortest_prefix = 4
        return reference

    monkeypatch.setattr(forward, "prefix_cache", noting)
    return start, computed


@pytest.mark.real
def test_a_changed_answer_finds_its_prefix_and_scores_as_if_cold(prefixes):
    (start, computed), asked = prefixes, query("What is it?", "coffee.jpg")
    first, second, cold = start(), start(), start(keeps_in=None)
    for precision in (Precision(), Precision("bfloat16")):
        first.score(Job(asked, TOKENS[::-1], precision), IDS)
        computed.clear()
        found = second.score(Job(asked, TOKENS, precision), IDS)
        assert not computed
        afresh = cold.score(Job(asked, TOKENS, precision), IDS)
        assert np.array_equal(found.logprobs, afresh.logprobs)
    assert_plain(start(), asked, query("What is it?", "rocket.jpg"))


@pytest.mark.real
def test_no_prefix_of_a_mistaken_or_shortened_model_is_kept_for_the_true_one(prefixes):
    (start, _), asked = prefixes, query("What is it?", "coffee.jpg")
    mistaken = start()
    mistaken.score(Job(asked, TOKENS, mistake=Mistake("rope-base", 10.0)), IDS)
    assert_plain(mistaken, asked)
    other = query("What is it?", "rocket.jpg")
    start(most_bytes=1).check_itself(other)
    assert_plain(start(), asked, other)


@pytest.mark.real
def test_a_run_writes_no_more_prefixes_than_the_cache_would_keep(prefixes, tmp_path):
    start, spare = prefixes[0], tmp_path / "cache/v1/spare"
    start().score(Job(query("What is it?", "coffee.jpg"), TOKENS), IDS)
    (one,) = spare.iterdir()
    reference = start(spare_bytes=one.stat().st_size)
    for picture in ("rocket.jpg", "horse.jpg", "coins.jpg"):
        reference.score(Job(query("What is it?", picture), TOKENS), IDS)
    assert len([*spare.iterdir()]) == 2

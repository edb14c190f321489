"""An encoder's output is kept on disk, and is found again only where it still holds."""

import numpy as np
import pytest

from mm_conformance.engines import Setup
from mm_conformance.protocol.precision import Precision
from mm_conformance.protocol.reference import Job
from mm_conformance.reference.transformers import TransformersReference
from mm_conformance.storage.cache import Cache
from testbed import miniatures
from testbed.components import WHISPER
from tests.reference.test_plain_pass import IDS, TOKENS, query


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

"""Whatever a score depends on is part of its key, and nothing else is."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from mm_conformance.protocol.commands import Load, LookUp, Score
from mm_conformance.protocol.hub_files import HubModel
from mm_conformance.protocol.precision import Precision
from mm_conformance.protocol.query import Media, Message, Query
from mm_conformance.protocol.reference import Job
from mm_conformance.reports.progress import Progress
from mm_conformance.run.score.plan import Passes
from mm_conformance.run.score.rounds import compute_one
from mm_conformance.run.session import open_session
from mm_conformance.settings.config import Config
from mm_conformance.worker.client import Worker
from testbed.fakes.project import TOY
from testbed.fakes.toy import Toy

PIXELS = np.arange(192, dtype=np.uint8).reshape(8, 8, 3)
JOB = Job(Query((Message("user", (0, "What is it?")),), (Media("image", PIXELS),)), (5, 6, 7))


class Bench:
    """A reference with its own cache, in which `JOB` has been scored."""

    def __init__(self, folder):
        self.folder, self.model = folder, folder / "model"
        self.model.mkdir()
        (self.model / "toy.json").write_text("{}")
        (self.model / "preprocessor_config.json").write_text("{}")
        self.adapter = shutil.copy(TOY, folder)
        assert self.misses(JOB) == [True]

    def misses(self, *jobs, commit=None, **config):
        calls, model = [], str(self.model)

        class Watched(Worker):
            def call(self, command, *more):
                calls.append(type(command))
                if isinstance(command, LookUp):
                    return HubModel(commit)
                if isinstance(command, Load) and commit:
                    command = replace(command, setup=replace(command.setup, model=model))
                return super().call(command, *more)

        settings = {"model": "some/name" if commit else model, **config}
        config = Config(
            reference=f"{self.adapter}:Reference", cache_dir=str(self.folder / "cache"), **settings
        )
        session = replace(open_session(config, self.folder, Progress(None)), start_worker=Watched)
        reference, missed = session.open_reference(), []
        try:
            for job in jobs:
                calls.clear()
                compute_one(reference, Passes(None, job, np.full((len(job.tokens) + 1, 1), 9)))
                missed.append(Score in calls)
                assert missed[-1] or Load not in calls
        finally:
            reference.release()
        return missed


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def asking(**changes):
    return replace(JOB, query=replace(JOB.query, **changes))


def test_each_part_of_a_job_misses_when_it_changes(bench):
    one_bit = PIXELS.copy()
    one_bit[3, 3, 1] ^= 1
    np.savez(bench.folder / "1234.npz", head=Toy(bench.model).head)
    changed = [
        replace(JOB, tokens=(5, 6, 8)),
        replace(JOB, precision=Precision("bfloat16")),
        replace(JOB, precision=Precision("float16")),
        replace(JOB, precision=Precision("bfloat16", weight_bits=8)),
        replace(JOB, precision=Precision("bfloat16", fp8_kv=True)),
        replace(JOB, weights=str(bench.folder / "1234.npz")),
        replace(JOB, pillow_resizer=True),
        asking(media=(Media("image", one_bit),)),
        asking(media=(Media("image", PIXELS.reshape(4, 16, 3)),)),
        asking(messages=(Message("user", (0, "What is it!")),)),
        asking(messages=(Message("user", ("What is it?", 0)),)),
        asking(template="{media}{prompt}"),
        asking(processor_options={"max_pixels": 64}),
        asking(tiles=2),
    ]
    assert bench.misses(*changed) == [True] * len(changed)
    assert bench.misses(JOB, *changed) == [False] * (1 + len(changed))


def test_the_token_limit_and_the_models_place_are_no_part_of_it(bench):
    copy = shutil.copytree(bench.model, bench.folder / "elsewhere")
    assert bench.misses(asking(max_tokens=99), model=str(copy)) == [False]


@pytest.mark.parametrize("file", ["toy.json", "preprocessor_config.json"])
def test_other_weights_or_another_processor_miss(bench, file):
    (bench.model / file).write_text('{"seed": 1}')
    assert bench.misses(JOB) == [True]


def test_another_revision_or_another_cut_misses(bench):
    assert [bench.misses(JOB, commit=c * 40) for c in "aab"] == [[True], [False], [True]]
    assert bench.misses(JOB, layers=1) == [True]


@pytest.mark.parametrize("library", ["transformers", "torch", "pillow"])
def test_another_library_version_misses(bench, monkeypatch, library):
    record = bench.folder / "site" / f"{library}-99.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Name: {library}\nVersion: 99\n")
    monkeypatch.setenv("PYTHONPATH", str(record.parent))
    assert bench.misses(JOB) == [True]


def test_other_code_in_the_adapter_misses(bench):
    (bench.folder / TOY.name).write_text(TOY.read_text() + "\n# changed\n")
    assert bench.misses(JOB) == [True]

import functools
import itertools
import json
from contextlib import closing
from dataclasses import replace

import pytest

from benchmarks.verdict.workers import Workers
from mm_conformance.reports.progress import Progress
from mm_conformance.run import commands
from mm_conformance.run.session import open_session
from mm_conformance.settings.config import Config
from mm_conformance.settings.target import Target
from testbed.components import ROOT
from testbed.families import catalogue


@pytest.fixture(scope="session")
def miniature(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    return functools.cache(lambda name: catalogue.build(name, folder / name))


@pytest.fixture(scope="session")
def workers(tmp_path_factory):
    with closing(Workers(tmp_path_factory.mktemp("logs"))) as kept:
        yield kept


@pytest.fixture
def judge(workers, tmp_path, monkeypatch):
    """A whole run, in worker processes that have imported their libraries already."""
    monkeypatch.chdir(ROOT)
    numbers = itertools.count()

    def judge(model, cases, *targets, **settings):
        folder = tmp_path / str(next(numbers))
        for name in ("cases", "out"):
            (folder / name).mkdir(parents=True)
        for name, case in cases.items():
            (folder / f"cases/{name}.json").write_text(json.dumps(case))
        config = Config(
            cases=(str(folder / "cases"),),
            model=str(model),
            targets=targets or (Target("itself"),),
            allow_paths=(str(ROOT / "cases"),),
            cache_dir=str(tmp_path / "cache"),
            embed_media=False,
            **{"diagnosis_seconds": 0, **settings},
        )
        session = open_session(config, folder / "out", Progress(None))
        judge.out = folder / "out"
        return commands.run(replace(session, start_worker=workers.start))

    return judge

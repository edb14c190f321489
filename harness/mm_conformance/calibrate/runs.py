"""Runs a target on a healthy model, and then with each fault."""

import functools
import itertools
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from mm_conformance.calibrate import plantings, suite
from mm_conformance.calibrate.measures import measure
from mm_conformance.calibrate.outcome import Calibration, Sweep
from mm_conformance.errors import InputError
from mm_conformance.protocol.commands import Snapshot
from mm_conformance.recording.file import Recording
from mm_conformance.reports.progress import Progress
from mm_conformance.results.run import Results
from mm_conformance.run import commands
from mm_conformance.run.interruption import interruptible
from mm_conformance.run.out_folder import claimed
from mm_conformance.run.score.reference import CachedReference
from mm_conformance.run.session import Session, open_session
from mm_conformance.settings.config import Config
from mm_conformance.settings.policy import Policy
from mm_conformance.settings.target import Target
from mm_conformance.worker.client import WorkerError
from mm_conformance.worker.kept import KeptWorkers

# These load no checkpoint that a fault could be planted in.
_WITH_OWN_WEIGHTS, _COMPILED = ("openai", "onnxruntime"), {"qpc", "onnx"}


def calibrate(
    config: Config, out: Path, progress: Progress, *, names_model: bool
) -> Iterator[Calibration]:
    """Of `config`, only the targets and the reference count. `names_model` adds its model."""
    plain = replace(
        config,
        only=(),
        tags=(),
        exclude=(),
        shard=None,
        layers=None,
        prompts=(),
        lora=config.lora if names_model else None,
        repeat=1,
        policy=Policy(accept=config.policy.accept),
        diagnosis_seconds=0,
        reference_answer=False,
    )
    numbers = itertools.count(1)
    for target in config.targets:
        has_own = names_model or _brings_its_weights(target)
        usual = {model: kind for model, kind in suite.MODELS.items() if kind not in target.lacks}
        models = {config.model: None} if has_own else usual or {suite.TEXT_MODEL: "text"}
        for model, modality in models.items():
            revision = config.revision if has_own else None
            own = replace(plain, model=model, revision=revision, targets=(target,))
            folder = out / str(next(numbers))
            # A reference on a card must be free to leave it to the target.
            roles = ("engine", *["reference"] * (config.reference_device == "cpu"))
            with closing(KeptWorkers(folder / "logs", roles)) as workers:
                yield _calibration(_Bench(own, folder, progress, workers), modality)


def _brings_its_weights(target: Target) -> bool:
    is_compiled = target.engine == "qefficient" and _COMPILED & target.options.keys()
    return bool(target.model or is_compiled) or target.engine in _WITH_OWN_WEIGHTS


@dataclass(frozen=True)
class _Bench:
    config: Config
    folder: Path
    progress: Progress
    workers: KeptWorkers

    def session(self, name: str, **changes: object) -> Session:
        config = replace(self.config, cases=(str(self.folder / "cases"),), **changes)  # type: ignore[arg-type]
        session = open_session(config, self.folder / name, self.progress)
        return replace(session, start_worker=self.workers.start)

    def run(self, name: str, **changes: object) -> Results:
        session = self.session(name, **changes)
        self.progress.say(f"== {self.config.targets[0].label}, {self.config.model}: {name}")
        with interruptible() as signalled, claimed(session.out, records_afresh=True):
            results = commands.run(session)
        if signalled.is_set():
            raise KeyboardInterrupt
        for problem in results.problems:
            self.progress.say(problem.text)
        self.progress.say(f"{results.headline}; see {session.out}", label=results.verdict)
        return results


def _calibration(bench: _Bench, modality: str | None) -> Calibration:
    (target,), model = bench.config.targets, bench.config.model
    reference = CachedReference(bench.session("healthy"))
    try:
        taken = [modality] if modality else reference.loaded.facts.modalities
    except WorkerError as error:
        raise InputError(f"--model: {error}") from None
    finally:
        reference.release()
    modality = suite.modality_among([name for name in taken if name not in target.lacks])
    suite.write_cases(bench.folder / "cases", modality)
    healthy = bench.run("healthy", repeat=2)
    measures = measure(Recording.open(bench.folder / "healthy"))
    if healthy.verdict != "pass":
        return Calibration(target, model, healthy, measures)
    sweeps = [_sweep(plantings.IN_MEDIA[modality], _faded(bench))] if modality != "text" else []
    if not _brings_its_weights(target):
        sweeps.append(_sweep(plantings.IN_WEIGHTS, _miswritten(bench)))
    return Calibration(target, model, healthy, measures, tuple(s for s in sweeps if s.runs))


def _sweep(fault: str, runs: Iterable[tuple[float, Results]]) -> Sweep:
    done = []
    for run in runs:
        done.append(run)
        if run[1].verdict != "fail":
            break
    return Sweep(fault, tuple(done))


def _faded(bench: _Bench) -> Iterator[tuple[float, Results]]:
    for strength in plantings.MEDIA_STRENGTHS:
        change = functools.partial(plantings.with_faded_media, strength=strength)
        with bench.workers.changing("engine", change):
            results = bench.run(f"media-{strength}", only=("alone-*",))
        yield strength, results


def _miswritten(bench: _Bench) -> Iterator[tuple[float, Results]]:
    config, (target,) = bench.config, bench.config.targets
    worker = bench.session("healthy").worker("reference", "reference", config.reference_python)
    checkpoint = Path(worker.call(Snapshot(config.model, config.revision), config.load_timeout))
    worker.close()
    for strength in (*plantings.WEIGHT_STRENGTHS, 0):
        with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
            if not plantings.plant_in_weights(checkpoint, Path(folder), strength):
                return
            faulty = replace(target, model=folder)
            results = bench.run(f"weights-{strength}", only=("alone-*",), targets=(faulty,))
        yield strength, results

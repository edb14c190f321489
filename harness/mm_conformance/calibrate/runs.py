"""Runs each target on a healthy model, and then with each planted fault."""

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
from mm_conformance.run.session import Session, open_session
from mm_conformance.settings.config import Config
from mm_conformance.settings.policy import Policy
from mm_conformance.settings.target import Target
from mm_conformance.worker.client import WorkerError
from mm_conformance.worker.kept import KeptWorkers

# These engines load no checkpoint that a fault could be planted in. Nor does the engine
# `qefficient`, if it has one of the options that name a compiled model.
_WITH_OWN_WEIGHTS, _COMPILED = ("openai", "onnxruntime"), {"qpc", "onnx"}


def calibrate(
    config: Config, out: Path, progress: Progress, *, names_model: bool
) -> Iterator[Calibration]:
    """Run each target healthy and, if it passes, with planted faults. Yield each model's outcome.

    `config` gives the targets and the reference, but not the cases. Of its policy, only `accept` is
    used. Its model is used in place of the usual small models if `names_model` says that the user
    passed `--model`, or if the target brings its own weights.
    """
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
            # Only a reference on the CPU is kept running between runs. A reference on an
            # accelerator must be able to end, so as to leave the accelerator to the target.
            roles = ("engine", "reference") if config.reference_device == "cpu" else ("engine",)
            with closing(KeptWorkers(folder / "logs", roles)) as workers:
                yield _calibration(_CalibrationRunner(own, folder, progress, workers), modality)


def _brings_its_weights(target: Target) -> bool:
    """Return whether the target has weights of its own, so that no fault can be planted in them.

    That is so for a target that names its own model, for a server, and for an exported or compiled
    model.
    """
    is_compiled = target.engine == "qefficient" and _COMPILED & target.options.keys()
    return bool(target.model or is_compiled) or target.engine in _WITH_OWN_WEIGHTS


@dataclass(frozen=True)
class _CalibrationRunner:
    """Makes the runs of one target on one model, and keeps their workers alive between runs."""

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


def _calibration(runner: _CalibrationRunner, modality: str | None) -> Calibration:
    (target,), model = runner.config.targets, runner.config.model
    reference = runner.session("healthy").open_reference()
    try:
        taken = [modality] if modality else reference.loaded.facts.modalities
    except WorkerError as error:
        raise InputError(f"--model: {error}") from None
    finally:
        reference.release()
    modality = suite.modality_among([name for name in taken if name not in target.lacks])
    suite.write_cases(runner.folder / "cases", modality)
    healthy = runner.run("healthy", repeat=2)
    measures = measure(Recording.open(runner.folder / "healthy"))
    if healthy.verdict != "pass":
        return Calibration(target, model, healthy, measures)
    sweeps = (
        [_sweep(plantings.IN_MEDIA[modality], _runs_with_faded_media(runner))]
        if modality != "text"
        else []
    )
    if not _brings_its_weights(target):
        sweeps.append(_sweep(plantings.IN_WEIGHTS, _runs_with_faulty_weights(runner)))
    return Calibration(target, model, healthy, measures, tuple(s for s in sweeps if s.runs))


def _sweep(fault: str, runs: Iterable[tuple[float, Results]]) -> Sweep:
    """Take runs with ever weaker faults, and stop after the first run that does not fail."""
    done = []
    for run in runs:
        done.append(run)
        if run[1].verdict != "fail":
            break
    return Sweep(fault, tuple(done))


def _runs_with_faded_media(runner: _CalibrationRunner) -> Iterator[tuple[float, Results]]:
    """Run the target on ever less faded media, and yield each fault's strength with the results."""
    for strength in plantings.MEDIA_STRENGTHS:
        change = functools.partial(plantings.with_faded_media, strength=strength)
        with runner.workers.changing("engine", change):
            results = runner.run(f"media-{strength}", only=("alone-*",))
        yield strength, results


def _runs_with_faulty_weights(runner: _CalibrationRunner) -> Iterator[tuple[float, Results]]:
    """Run the target on ever less faulty weights, and yield each strength with the results.

    The last strength is 0, as a control. Yield nothing if the checkpoint has no weight to alter.
    """
    config, (target,) = runner.config, runner.config.targets
    workers = runner.session("healthy").workers
    worker = workers.start("reference", "reference", config.reference_python)
    wanted = Snapshot(config.model, config.revision)
    checkpoint = Path(workers.hub.snapshot(lambda c: worker.call(c, config.load_timeout), wanted))
    worker.close()
    for strength in (*plantings.WEIGHT_STRENGTHS, 0):
        with tempfile.TemporaryDirectory(dir=runner.folder) as folder:
            if not plantings.plant_in_weights(checkpoint, Path(folder), strength):
                return
            faulty = replace(target, model=folder)
            results = runner.run(f"weights-{strength}", only=("alone-*",), targets=(faulty,))
        yield strength, results

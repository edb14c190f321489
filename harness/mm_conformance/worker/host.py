"""Holds a worker's adapter, and carries out each command on it."""

import contextlib
import errno
import functools
import sys
import time
import traceback
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from mm_conformance.protocol import commands
from mm_conformance.protocol.commands import Command, Computed
from mm_conformance.protocol.deviations import WeightCheck
from mm_conformance.protocol.engine import EngineInfo, Refusal, SetupError, versions_of
from mm_conformance.protocol.modules import NOTHING_TO_TRACE, TraceScope
from mm_conformance.protocol.query import Query
from mm_conformance.protocol.reference import UnfitError
from mm_conformance.worker import hub
from mm_conformance.worker.adapters import make_importable
from mm_conformance.worker.bursts import counting, serve_burst
from mm_conformance.worker.capacity import peak_memory
from mm_conformance.worker.code import imported_paths, loaded_code, loaded_files, reference_code
from mm_conformance.worker.hidden_states import trace_hidden_states
from mm_conformance.worker.importing import EarlyImport, class_of
from mm_conformance.worker.reads import settings_files, watching
from mm_conformance.worker.spinning import spin_longer_if_undisturbed

_REFERENCE_LIBRARIES = (
    *("torch", "torchvision", "transformers", "tokenizers", "ibm-fms", "fms"),
    *("numpy", "pillow", "jinja2", "num2words", "compressed-tensors", "bitsandbytes"),
    *("torchaudio", "mistral-common", "gguf"),
)


class Host:
    def __init__(self, adapter: Any = None, early: EarlyImport | None = None) -> None:
        self._adapter, self._early = adapter, early or EarlyImport()
        self._settings_files: dict[str, str] = {}

    def obey(self, command: Command[Any]) -> Any:
        """Carry out a command from the harness in this worker, and return its reply.

        For `Score`, `Serve` and `Download`, return a generator that does the work, yields each
        partial result and returns the reply.
        """
        adapter = self._adapter
        match command:
            case commands.LookUp():
                return hub.look_up(command, goes_offline=True)
            case commands.Download(model, commit, names, folder):
                return hub.download(model, commit, names, folder)
            case commands.Snapshot(model, revision):
                return hub.snapshot(model, revision)
            case commands.WatchCores():
                spin_longer_if_undisturbed()
            case commands.EarlySeconds():
                return self._early.seconds
            case commands.Load(named, setup):
                self._adapter = adapter = None  # Free the old adapter's memory for the new one.
                if self._early.error:
                    raise self._early.error
                with watching() as opened:
                    opened |= self._early.opened
                    kind = class_of(named)
                    with _explaining_missing_model(setup.model):
                        self._adapter = kind(setup)
                beside = None if named.is_built_in else named.location
                self._settings_files = settings_files(opened, beside, setup.options)
                return described(self._adapter.info)
            case commands.Foresee(named, setup, queries):
                kind = class_of(named)
                with _explaining_missing_model(setup.model):
                    return kind.forecast(setup, queries)
            case commands.Measure(named, setup, queries, sample):
                kind = class_of(named)
                with _explaining_missing_model(setup.model):
                    return kind.measure(setup, queries, sample)
            case commands.ReferenceCode(named):
                make_importable(named.module, named.location)
                code = reference_code(named.module, _REFERENCE_LIBRARIES)
                return {**code, commands.ADAPTER_CLASS: named.attribute}
            case commands.EngineCode(named):
                return loaded_code(named.module, adapter.info.versions)
            case commands.Imported(also):
                return imported_paths(also)
            case commands.FilesRead(with_modules):
                return self._settings_files | (loaded_files() if with_modules else {})
            case commands.Generate(queries):
                counted, started = counting(adapter), time.perf_counter()
                answers = adapter.generate(list(queries))
                seconds = time.perf_counter() - started
                return {"answers": answers, "seconds": seconds, "counts": counted()}
            case commands.Serve():
                return serve_burst(adapter, command)
            case commands.Trace(queries, folder, scope):
                return _trace(adapter, list(queries), folder, scope)
            case commands.ProfileLayers(traced, seconds):
                if not hasattr(adapter, "profile"):
                    raise Refusal("only the transformers reference compares modules")
                return adapter.profile(traced, seconds)
            case commands.CheckLayers(traced):
                if not hasattr(adapter, "check_layers"):
                    raise Refusal("only the transformers reference compares layers")
                return adapter.check_layers(traced)
            case commands.CheckWeights(path, precision):
                compare = getattr(adapter, "check_weights", lambda *_: WeightCheck())
                return compare(path, precision)
            case commands.BlameModule(traced, seconds, reproducer):
                return adapter.blame(traced, seconds, reproducer)
            case commands.SaveWeights(path):
                return _save_weights(adapter, path)
            case commands.Facts():
                return adapter.facts
            case commands.Vocabulary():
                return adapter.vocabulary()
            case commands.PromptIds(query):
                return adapter.prompt_ids(query)
            case commands.CheckMedia(query):
                getattr(adapter, "check", lambda _: None)(query)
            case commands.CheckItself(query):
                adapter.check_itself(query)
                return _peak_megabytes()
            case commands.Embed(query):
                return adapter.embed(query)
            case commands.Score():
                return _score(adapter, command)
            case commands.Close():
                getattr(adapter, "close", lambda: None)()
        return None


def describe_error(error: BaseException, *, loading: bool) -> tuple[str, str]:
    """Return an error's kind (`usage`, `input`, `missing`, `refusal` or `crash`) and its message.

    A `SetupError` is `usage`, an `UnfitError` is `input`, and a `Refusal` is `refusal`. `loading`
    says that the command may load a model. A failed import is then `missing`, and the message is
    the package's name. When not loading, a ValueError or NotImplementedError is a `refusal` too.
    Anything else is a `crash`.
    """
    if isinstance(error, SetupError):
        return "usage", str(error)
    if isinstance(error, UnfitError):
        return "input", str(error)
    if loading and isinstance(error, ModuleNotFoundError):
        return "missing", (error.name or "").partition(".")[0] or str(error)
    if isinstance(error, Refusal | MemoryError) and str(error):
        return "refusal" if isinstance(error, Refusal) else "crash", str(error)
    # This is how most libraries reject an input.
    rejected = isinstance(error, ValueError | NotImplementedError) and not loading
    return "refusal" if rejected else "crash", f"{type(error).__name__}: {error}"


def described(info: Any) -> EngineInfo:
    """Return an engine's `info`, with what this process knows of the libraries that it runs on."""
    return cast(EngineInfo, _with_split_sums(_with_its_torchvision(info)))


def _with_its_torchvision(info: Any) -> Any:
    if getattr(info, "resizer", None) != "torchvision":
        return info
    return replace(info, versions=info.versions | (versions_of("torchvision") | info.versions))


def _with_split_sums(info: Any) -> Any:
    """Return an engine's `info`, declaring `split-sums` if torch lets cuBLAS make them here."""
    if "torch" not in sys.modules or "cuda" not in getattr(info, "device", ""):
        return info
    from mm_conformance.worker.roundings import has_split_sums

    words = (*info.declares, "split-sums") if has_split_sums(info.dtype) else info.declares
    return replace(info, declares=tuple(dict.fromkeys(words)))


@contextlib.contextmanager
def _explaining_missing_model(model: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (None, errno.ENOENT) or model not in str(error):
            raise
        problem = str(error).strip().splitlines()[0]
        raise SetupError(
            f"{model} cannot be loaded: {problem} Check the model's name or folder."
        ) from error


def _trace(adapter: Any, queries: list[Query], folder: str, scope: TraceScope) -> Any:
    if hasattr(adapter, "trace_modules"):
        return adapter.trace_modules(queries, folder, scope)
    # The verdict on 4-bit activations needs more than hidden states: linear modules, and decoding.
    if callable(getattr(adapter, "hidden_states", None)) and scope.linears == "none":
        return trace_hidden_states(adapter, queries[0], Path(folder))
    if "torch" not in sys.modules:
        raise Refusal(NOTHING_TO_TRACE)
    from mm_conformance.worker.tracing import model_of, tracing

    with tracing(model_of(adapter), Path(folder), scope):
        return adapter.generate(queries)[0]


def _save_weights(adapter: Any, path: str) -> int:
    """Write the engine's dequantised weights to an .npz file, and return how many arrays.

    An adapter without a `weights` method gives an empty file and 0. The arrays are written one at a
    time, since all of them in float32 may not fit in memory.
    """
    try:
        with zipfile.ZipFile(path, "w") as archive:
            for name, weight in getattr(adapter, "weights", tuple)():
                # The entry has no timestamp, so that the same weights give the same file.
                with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                    np.save(member, weight, allow_pickle=False)
            return len(archive.namelist())
    except OSError as error:
        raise SetupError(
            f"--out: the target's dequantised weights cannot be written ({error.strerror}). "
            "Make room there, and go on with --resume."
        ) from error


def _score(adapter: Any, command: commands.Score) -> Iterator[Computed]:
    def one_by_one(jobs: list[Any]) -> Iterator[Callable[[Any], Any]]:
        return (functools.partial(adapter.score, job) for job in jobs)

    results = getattr(adapter, "score_all", one_by_one)([each.job for each in command.passes])
    kept: dict[int, Any] = {}
    for index, (each, scored_at) in enumerate(zip(command.passes, results, strict=True)):
        try:
            alike = (kept[n][: len(each.ids)] for n in each.like if n in kept)
            scored = scored_at(np.hstack([each.ids, *alike]))
        except Exception as error:
            kind, message = describe_error(error, loading=False)
            if kind not in ("input", "refusal"):
                raise
            traceback.print_exc()
            yield Computed(index, None, kind, message)
        else:
            kept[index] = scored.ids
            yield Computed(index, scored, peak_megabytes=_peak_megabytes())


def _peak_megabytes() -> int:
    return peak_memory() // 1_000_000

"""A worker's loop: one call in, one reply out."""

import errno
import faulthandler
import importlib
import os
import signal
import sys
import time
import traceback
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from mm_conformance.codec import from_data
from mm_conformance.protocol import wire
from mm_conformance.protocol.engine import Refusal, Setup, SetupError
from mm_conformance.protocol.query import Query
from mm_conformance.protocol.reference import Job, TooLongError
from mm_conformance.worker.adapters import make_importable
from mm_conformance.worker.code import code_of, loaded_code

_REFERENCE_LIBRARIES = (
    *("torch", "torchvision", "transformers", "tokenizers", "ibm-fms", "fms"),
    *("numpy", "pillow", "jinja2", "num2words"),
)


class _Host:
    """Its public methods are the calls that a worker takes."""

    def __init__(self) -> None:
        self._adapter: Any = None

    def reference_code(self, adapter: dict[str, Any]) -> dict[str, str]:
        """Without loading it."""
        make_importable(adapter["module"], adapter["location"])
        found = code_of(adapter["module"], _REFERENCE_LIBRARIES)
        return {**found, "the class": adapter["attribute"]}

    def engine_code(self, adapter: dict[str, Any]) -> dict[str, str]:
        """Once it has loaded."""
        return loaded_code(adapter["module"], self._adapter.info.versions)

    def commit(self, model: str, revision: str | None) -> str:
        from huggingface_hub import hf_hub_download

        try:
            return str(Path(hf_hub_download(model, "config.json", revision=revision)).parent.name)
        except Exception as error:
            problem = " ".join(str(error).split())[:300]
            raise SetupError(
                f"{model} is no folder, and the Hugging Face hub does not give it ({problem}). "
                "Check the name, the revision, the network and HF_TOKEN."
            ) from error

    def load(self, adapter: dict[str, Any], setup: Any) -> Any:
        make_importable(adapter["module"], adapter["location"])
        kind = getattr(importlib.import_module(adapter["module"]), adapter["attribute"], None)
        if kind is None:
            raise SetupError(f"{adapter['module']} has no {adapter['attribute']}. Check the name.")
        self._adapter = None
        try:
            self._adapter = kind(from_data(Setup, setup))
        except OSError as error:
            model = setup["model"]
            if error.errno not in (None, errno.ENOENT) or model not in str(error):
                raise
            problem = str(error).strip().splitlines()[0]
            raise SetupError(
                f"{model} cannot be loaded: {problem} Check the model's name or folder."
            ) from error
        return self._adapter.info

    def generate(self, queries: list[Any]) -> Any:
        requests = [from_data(Query, query) for query in queries]
        started = time.perf_counter()
        answers = self._adapter.generate(requests)
        return {"answers": answers, "seconds": time.perf_counter() - started}

    def save_weights(self, path: str) -> int:
        """One layer at a time, since all of them in float32 may not fit in memory."""
        try:
            with zipfile.ZipFile(path, "w") as archive:
                for name, weight in getattr(self._adapter, "weights", tuple)():
                    # With no time in it, so that the same weights give the same file.
                    entry = zipfile.ZipInfo(f"{name}.npy")
                    with archive.open(entry, "w", force_zip64=True) as member:
                        np.save(member, weight, allow_pickle=False)
                return len(archive.namelist())
        except OSError as error:
            raise SetupError(
                f"--out: the target's dequantised weights cannot be written ({error.strerror}). "
                "Make room there, and go on with --resume."
            ) from error

    def facts(self) -> Any:
        return self._adapter.facts

    def vocabulary(self) -> Any:
        return self._adapter.vocabulary()

    def score(self, job: Any, ids: Any) -> Any:
        return self._adapter.score(from_data(Job, job), ids)

    def check(self, query: Any) -> None:
        getattr(self._adapter, "check", lambda _: None)(from_data(Query, query))

    def embed(self, query: Any) -> Any:
        return self._adapter.embed(from_data(Query, query))

    def close(self) -> None:
        getattr(self._adapter, "close", lambda: None)()


def serve(read_fd: int, write_fd: int) -> None:
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR2, all_threads=False)  # Shows where a hang is.
    for descriptor in (read_fd, write_fd):
        os.set_inheritable(descriptor, False)
    host, own_pid = _Host(), os.getpid()
    with os.fdopen(read_fd, "rb") as calls, os.fdopen(write_fd, "wb") as replies:
        while calls.peek(1):
            call = wire.unpack(lambda size: bytearray(calls.read(size)))
            reply = _reply(host, call)
            if os.getpid() != own_pid:
                os._exit(0)  # An engine forked, and its child has come back here too.
            sys.stdout.flush()
            replies.writelines(reply)
            replies.flush()


def _reply(host: _Host, call: dict[str, Any]) -> list[bytes]:
    try:
        return wire.pack({"id": call["id"], "value": getattr(host, call["name"])(**call["with"])})
    except Exception as error:
        traceback.print_exc()
        kind, message = _describe(error, loading=call["name"] in ("load", "commit"))
        return wire.pack({"id": call["id"], "error": kind, "message": message})


def _describe(error: Exception, *, loading: bool) -> tuple[str, str]:
    if isinstance(error, SetupError):
        return "usage", str(error)
    if isinstance(error, TooLongError):
        return "input", str(error)
    if loading and isinstance(error, ModuleNotFoundError):
        return "missing", (error.name or "").partition(".")[0] or str(error)
    if isinstance(error, Refusal | MemoryError) and str(error):
        return "refusal" if isinstance(error, Refusal) else "crash", str(error)
    # This is how most libraries reject an input.
    rejected = isinstance(error, ValueError | NotImplementedError) and not loading
    return "refusal" if rejected else "crash", f"{type(error).__name__}: {error}"

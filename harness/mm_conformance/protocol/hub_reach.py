"""Finds out within seconds whether the Hugging Face hub answers.

The hub's own client tries each file again and again, which takes minutes on a machine that is
offline. This module needs `huggingface_hub` only when its functions are called.
"""

import json
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_SECONDS_IF_CACHED, _SECONDS_OTHERWISE = 5, 30
_CONFIGS = ("config.json", "adapter_config.json")
_WEIGHTS = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors")
_TOO_MANY_REQUESTS, _NOT_FOUND = 429, 404
_REASONS = ("X-Error-Code", "X-Error-Message")


@dataclass(frozen=True)
class Reach:
    """The outcome of one try to reach the hub."""

    problem: str = ""
    """Why the hub gave no answer. It is empty if the hub answered, even with a refusal."""
    commit: str | None = None
    """The commit that the hub has named for the model's revision, if any."""


def cached_folder(model: str, revision: str | None) -> Path | None:
    """Return the folder in which this machine has files of the model's revision, or None."""
    from huggingface_hub import try_to_load_from_cache

    found = (try_to_load_from_cache(model, name, revision=revision) for name in _CONFIGS)
    return next((Path(each).parent for each in found if isinstance(each, str)), None)


def has_weights(folder: Path) -> bool:
    """Return whether the folder holds all weights of a model, in one file or in several."""
    for name in _WEIGHTS:
        if (index := folder / f"{name}.index.json").exists():
            parts = json.loads(index.read_bytes())["weight_map"].values()
            return all((folder / part).exists() for part in set(parts))
        if (folder / name).exists():
            return True
    return False


def reach(model: str, revision: str | None) -> Reach:
    """Ask the hub once about the model. The wait is short if this machine has the model anyway."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    url = hf_hub_url(model, _CONFIGS[0], revision=revision)
    folder = cached_folder(model, revision)
    is_cached = bool(folder and has_weights(folder))
    seconds = _SECONDS_IF_CACHED if is_cached else _SECONDS_OTHERWISE
    outcomes = [Reach(f"no answer within {seconds} s")]

    def ask() -> None:
        try:
            outcomes.append(Reach(commit=get_hf_file_metadata(url, timeout=seconds).commit_hash))
        except Exception as error:  # Each release of the client has its own errors.
            status, headers = _reply_in(error)
            is_refusal = status is not None and status < 500 and status != _TOO_MANY_REQUESTS
            # On a closed network, it is often a proxy that refuses. The hub says why it does.
            is_the_hubs = any(name in headers for name in _REASONS)
            is_answer = is_refusal and (is_the_hubs or status == _NOT_FOUND or not is_cached)
            problem = f"status {status}" if status else type(error).__name__
            outcomes.append(Reach("" if is_answer else problem))

    # A name lookup knows no time-out, so it is left behind in a thread.
    (thread := threading.Thread(target=ask, daemon=True)).start()
    thread.join(seconds)
    return outcomes[-1]


def means_unknown(error: Exception) -> bool:
    """Return whether this error of the hub's client says that the hub has no model of that name."""
    from huggingface_hub.errors import HFValidationError

    status, headers = _reply_in(error)
    # Without a token, the status for an unknown model is 401.
    is_missing = status == _NOT_FOUND or headers.get("X-Error-Code") == "RepoNotFound"
    return is_missing or isinstance(error, HFValidationError)


def _reply_in(error: Exception) -> tuple[int | None, Any]:
    """Return the status and headers of the reply that caused the error, or None and no headers."""
    response = getattr(error, "response", None)
    return getattr(response, "status_code", None), getattr(response, "headers", {})

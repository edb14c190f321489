"""Starts a server, waits until it serves, and stops it."""

import contextlib
import shlex
import subprocess
import time

from mm_conformance.engines.openai.client import Client, ServerError
from mm_conformance.protocol.engine import SetupError

_POLL_SECONDS = 0.25
_STOP_SECONDS = 8
_LOADING = 503


def start(command: str | list[str], port: int, client: Client) -> "subprocess.Popen[bytes]":
    """Start the server with `command`, and return its process once it answers `client`.

    `{port}` in the command is replaced by `port`. The server's output goes to the engine's log.
    Only the harness's time-out for loading limits the wait.

    Raise `SetupError` if a server already answers at that address or the command cannot be run, and
    `RuntimeError` if the server exits while starting.
    """
    if _is_serving(client):
        raise SetupError(
            f"a server already answers at {client.base_url}, and would be checked in place of "
            "`command`. Stop it, or use another port."
        )
    try:
        words = shlex.split(command) if isinstance(command, str) else command
        filled = [str(word).replace("{port}", str(port)) for word in words]
        process = subprocess.Popen(filled, stdin=subprocess.DEVNULL)
    except (OSError, ValueError, IndexError) as error:
        raise SetupError(f"--engine-option: command does not start ({error}). Check it.") from None
    while not _is_serving(client):
        if process.poll() is not None:
            raise RuntimeError(f"the server exited with code {process.returncode} while starting")
        time.sleep(_POLL_SECONDS)
    return process


def stop(process: "subprocess.Popen[bytes]") -> None:
    """Ask the server to terminate, and wait a few seconds for it to exit.

    Any process that is still running afterwards is killed when the engine's worker process ends.
    """
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_STOP_SECONDS)


def _is_serving(client: Client) -> bool:
    """Return whether a server answers at the client's address and has finished loading.

    Any HTTP answer but 503 counts, even an error such as a rejected key.
    """
    try:
        client.models()
    except ServerError as error:
        return error.status not in (None, _LOADING)
    return True

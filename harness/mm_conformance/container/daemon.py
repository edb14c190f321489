"""Connects to the Docker daemon, runs containers to their end, and removes them."""

import contextlib
import os
import signal
import tarfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import docker
from docker.errors import APIError, DockerException, NotFound
from docker.models.containers import Container

from mm_conformance.container.log_copy import Log, copy_log
from mm_conformance.errors import ConformanceError

# The harness writes its partial reports within 5 s. The Actions runner kills after 10.
_GRACE_SECONDS = 6.0
_LAST_LINES_SECONDS = 30.0
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass(frozen=True)
class DaemonKind:
    """The traits of a Docker or Podman daemon that change which `docker run` flags it needs."""

    is_rootless: bool = False
    is_podman: bool = False


def connect() -> docker.DockerClient:
    try:
        # No time limit: a pull or a build step can be silent for minutes.
        return docker.from_env(timeout=None)  # type: ignore[arg-type]
    except DockerException as error:
        address = os.environ.get("DOCKER_HOST", "its default socket")
        remedy = (
            "add this user to the docker group"
            if "Permission denied" in str(error)
            else "start Docker, set DOCKER_HOST, or run without a container"
        )
        raise ConformanceError(f"cannot reach a Docker daemon at {address}; {remedy}") from None


def kind_of(client: docker.DockerClient) -> DaemonKind:
    components = [each.get("Name", "") for each in client.version().get("Components") or []]
    return DaemonKind(
        is_rootless="name=rootless" in (client.info().get("SecurityOptions") or []),
        is_podman=any(name.startswith("Podman") for name in components),
    )


@contextlib.contextmanager
def handling_signals(handler: Callable[..., Any]) -> Iterator[None]:
    """Handle SIGINT, SIGTERM and SIGHUP with `handler` for the duration of the block."""
    previous = {number: signal.signal(number, handler) for number in _STOP_SIGNALS}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def run_container(
    client: docker.DockerClient,
    image: str,
    command: Sequence[str],
    options: dict[str, Any],
    log: Log,
    *,
    archive: IO[bytes] | None = None,
    on_success: Callable[[Container], object] = lambda _: None,
) -> int:
    """Run a container to its end, remove it, and return its exit code.

    `options` are keyword arguments for the docker package's `create`, and `log` gets each line of
    output. `archive` is a tar file that is unpacked at the container's root before the start.
    `on_success` is called before the removal if the exit code is 0. SIGINT, SIGTERM or SIGHUP to
    this process stops the container, and raises `ConformanceError`.
    """
    # From here on a signal is only noted, so that it cannot prevent the container's removal.
    signals: list[int] = []
    with handling_signals(lambda number, _: signals.append(number)):
        container = client.containers.create(image, list(command), **options)
        try:
            if archive:
                container.put_archive("/", _without_padding(archive))
            copier = copy_log(container, log)
            container.start()
            code = _wait(container, signals)
            copier.join(0.5 if signals else _LAST_LINES_SECONDS)
            if not code and not signals:
                on_success(container)
        finally:
            fate = "was removed"
            try:
                remove(client, str(container.id))
            except APIError as error:  # The verdict stands, whatever becomes of the container.
                fate = "could not be removed"
                log(f"The container {container.short_id} {fate}: {explain(error)}")
    if signals:
        raise ConformanceError(f"interrupted; the container {fate}")
    return code


def remove(client: docker.DockerClient, container: str) -> None:
    """Kill and remove a container with its anonymous volumes, if the container still exists."""
    # Podman's forced removal would first wait ten seconds for the container to stop.
    with contextlib.suppress(APIError):
        client.api.kill(container)
    with contextlib.suppress(NotFound):
        client.api.remove_container(container, v=True, force=True)


def explain(error: Exception) -> str:
    """Return the daemon's explanation of an error, or else the error's text, on one line."""
    return " ".join(str(getattr(error, "explanation", None) or error).split())


def _without_padding(archive: IO[bytes]) -> IO[bytes]:
    """Cut off the zeros that follow a tar file's end marker, and return the file, rewound.

    Podman stops reading at that marker, and then sometimes fails on the rest with a broken pipe.
    """
    with tarfile.open(fileobj=archive) as members:
        members.getmembers()
        archive.truncate(members.offset + 2 * tarfile.BLOCKSIZE)
    archive.seek(0)
    return archive


def _wait(container: Container, signals: Sequence[int]) -> int:
    """Wait for the container to end, and return its exit code.

    A signal handler appends to `signals` meanwhile. Once a signal appears there, the container gets
    SIGTERM and six seconds to end. If it still runs then, return 3, the harness's code for an
    error.
    """
    deadline = None
    while deadline is None or time.monotonic() < deadline:
        container.reload()
        if container.status not in ("created", "running", "paused"):
            return int(container.attrs["State"]["ExitCode"])
        if signals and deadline is None:
            deadline = time.monotonic() + _GRACE_SECONDS
            # The container may have ended this instant.
            with contextlib.suppress(APIError):
                container.kill("SIGTERM")
        time.sleep(0.25)
    return ConformanceError.exit_code

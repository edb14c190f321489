"""Runs one harness command in the image, and leaves no container behind."""

import contextlib
import os
import secrets
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import docker
from docker.errors import APIError, DockerException, NotFound
from docker.models.containers import Container

from mm_conformance.container.flags import Flag
from mm_conformance.container.image import Build, build, explain, find_source, pull
from mm_conformance.container.options import create_options, host_path, mount_target
from mm_conformance.container.plan import Plan, make_plan, shell_command
from mm_conformance.container.presets import missing_device
from mm_conformance.errors import ConformanceError
from mm_conformance.redaction import find_secrets, redact
from mm_conformance.reports.escape import log_safe
from mm_conformance.reports.names import remove_reports

# The harness writes its partial reports within 5 s. The Actions runner kills after 10.
_GRACE_SECONDS = 6.0
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass(frozen=True)
class Launch:
    arguments: Sequence[str]
    flags: Sequence[Flag]
    # A ready image. Without one, the Dockerfile in `source` is built.
    image: str | None
    source: Path | None
    build_arguments: Mapping[str, str]
    pull: str
    preset: str | None
    name: str | None


def dry_run(launch: Launch) -> str:
    plan = _plan(launch)
    if launch.image:
        return shell_command(plan, launch.image)
    recipe = _recipe(launch)
    building = redact(recipe.shell_command, find_secrets(launch.build_arguments))
    return f"{building}\n{shell_command(plan, recipe.tag)}"


def run(launch: Launch, echo: Callable[[str], None]) -> int:
    """The harness's exit code. Any other ending is an error, so 0 and 1 are always verdicts."""
    plan = _plan(launch)
    if plan.out:
        remove_reports(plan.out)
    hidden = (*plan.secrets, *find_secrets(launch.build_arguments))

    def log(line: str) -> None:
        echo(log_safe(redact(line, hidden)))

    _check_host(plan)
    with contextlib.closing(_connect()) as client, handling_signals(signal.default_int_handler):
        try:
            if "name=rootless" in (client.info().get("SecurityOptions") or []):
                plan = _plan(launch, rootless=True)
            image = _get_image(client, launch, log)
            for folder in plan.writable:
                folder.mkdir(parents=True, exist_ok=True)
            code = _run_container(client, image, plan, log)
        except (DockerException, OSError) as error:
            message = f"could not run the container: {explain(error)}{_hint(error)}"
            raise ConformanceError(redact(message, hidden)) from None
    return _checked(code, plan)


def remove_container(name: str) -> None:
    """For when the launcher itself was killed."""
    with contextlib.closing(_connect()) as client:
        _remove(client, name)


def _plan(launch: Launch, *, rootless: bool = False) -> Plan:
    name = launch.name or f"mm-conformance-{secrets.token_hex(6)}"
    return make_plan(
        launch.arguments, launch.flags, preset=launch.preset, name=name, rootless=rootless
    )


def _recipe(launch: Launch) -> Build:
    network = create_options(launch.flags, os.environ).get("network_mode")
    return Build(find_source(launch.source), launch.build_arguments, network)


def _check_host(plan: Plan) -> None:
    if node := missing_device(plan.preset, Path("/")):
        raise ConformanceError(
            f"this host has no {plan.preset} device ({node} is missing); "
            "install its driver, or choose another runner or preset"
        )
    for flag in plan.flags:
        path = host_path(flag)
        if path and not path.exists() and path not in plan.writable:
            raise ConformanceError(f"this host has no {path}; correct or remove that {flag.name}")


def _connect() -> docker.DockerClient:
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


def _hint(error: Exception) -> str:
    text = explain(error)
    if "could not select device driver" in text:
        return "; install the NVIDIA Container Toolkit"
    if "bind source path does not exist" in text:
        return "; the daemon does not share this machine's files, so run without a container"
    return ""


def _get_image(client: docker.DockerClient, launch: Launch, log: Callable[[str], None]) -> str:
    if launch.image:
        pull(client, launch.image, launch.pull, log)
        return launch.image
    recipe = _recipe(launch)
    if base := recipe.arguments.get("BASE_IMAGE"):
        pull(client, base, launch.pull, log)
    return build(client, recipe, log)


@contextlib.contextmanager
def handling_signals(handler: Callable[..., Any]) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number in _STOP_SIGNALS}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def _run_container(
    client: docker.DockerClient, image: str, plan: Plan, log: Callable[[str], None]
) -> int:
    # From here a signal is only noted, so that none can come between creating and removing.
    signals: list[int] = []
    with handling_signals(lambda number, _: signals.append(number)):
        options = create_options(plan.flags, os.environ)
        container = client.containers.create(image, list(plan.arguments), **options)
        try:
            container.start()
            reader = threading.Thread(target=_copy_log, args=(container, log), daemon=True)
            reader.start()
            code = _wait(container, signals)
            reader.join(timeout=0.5 if signals else 10)
        finally:
            _remove(client, str(container.id))
            if plan.hand_back_to:
                _hand_back(client, image, plan)
    if signals:
        raise ConformanceError("interrupted; the container was removed")
    return code


def _wait(container: Container, signals: Sequence[int]) -> int:
    deadline = None
    while deadline is None or time.monotonic() < deadline:
        container.reload()
        if container.status not in ("created", "running", "paused"):
            return int(container.attrs["State"]["ExitCode"])
        if signals and deadline is None:
            deadline = time.monotonic() + _GRACE_SECONDS
            # It may have ended this instant.
            with contextlib.suppress(APIError):
                container.kill("SIGTERM")
        time.sleep(0.25)
    return ConformanceError.exit_code


def _copy_log(container: Container, log: Callable[[str], None]) -> None:
    """Whole lines only, since a secret or a workflow command can span two chunks."""
    rest = b""
    # A daemon may keep no log, and a removal cuts the stream. Neither changes the verdict.
    with contextlib.suppress(DockerException, OSError):
        for chunk in container.logs(stream=True, follow=True):
            *lines, rest = (rest + chunk).split(b"\n")
            for line in lines:
                log(line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace"))
        if rest:
            log(rest.decode(errors="replace"))


def _remove(client: docker.DockerClient, container: str) -> None:
    # Podman's forced removal would first wait ten seconds for the container to stop.
    with contextlib.suppress(APIError):
        client.api.kill(container)
    with contextlib.suppress(NotFound):
        client.api.remove_container(container, v=True, force=True)


def _hand_back(client: docker.DockerClient, image: str, plan: Plan) -> None:
    """Give the calling user what a container of another user wrote."""
    folders = list(map(str, plan.writable))
    mounts = [flag for flag in plan.flags if mount_target(flag) in folders]
    container = client.containers.create(
        image,
        ["-R", str(plan.hand_back_to), *filter(None, map(mount_target, mounts))],
        entrypoint=["chown"],
        user="0:0",
        network_mode="none",
        **create_options(mounts, {}),
    )
    try:
        container.start()
        container.wait()
    finally:
        _remove(client, str(container.id))


def _checked(code: int, plan: Plan) -> int:
    if code not in (0, 1, 2, 3):
        cause = "it was killed, most often for lack of memory" if code == 137 else "see its log"
        raise ConformanceError(f"the container ended with exit code {code}: {cause}")
    if code in (0, 1) and plan.out and not (plan.out / "results.json").is_file():
        raise ConformanceError(
            f"the container ended with exit code {code} and left no results in {plan.out}; "
            "is it an mm-conformance image? An engine's own image goes in base-image"
        )
    return code

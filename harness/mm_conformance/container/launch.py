"""Runs one harness command in the image, and leaves no container behind."""

import contextlib
import io
import os
import secrets
import signal
import tarfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import docker
from docker.errors import DockerException

from mm_conformance.checkout.setup import SETUP_VARIABLE
from mm_conformance.container import daemon, setup
from mm_conformance.container.daemon import Kind, explain, handling_signals, run_container
from mm_conformance.container.dry_run import shell_commands
from mm_conformance.container.flags import Flag
from mm_conformance.container.image import (
    ENTRYPOINT,
    HOME,
    PYTHON_IMAGE,
    REFERENCE_PYTHON,
    Build,
    build,
    find_source,
    pull,
)
from mm_conformance.container.log_copy import Log
from mm_conformance.container.options import create_options, host_path, mount_target
from mm_conformance.container.plan import HELPER, Plan, make_plan, with_defaults
from mm_conformance.container.presets import missing_device
from mm_conformance.container.sharing import with_stand_ins
from mm_conformance.container.volume import INSTALLER, volume_for
from mm_conformance.errors import ConformanceError
from mm_conformance.reports.escape import log_safe
from mm_conformance.reports.names import remove_reports
from mm_conformance.storage.redaction import find_secrets, redact
from mm_conformance.worker.capacity import IMAGES_THREADS

_HINTS = {
    "could not select device driver": "install the NVIDIA Container Toolkit",
    "CDI device": "install the NVIDIA Container Toolkit, and run `nvidia-ctk cdi generate`",
    "bind source path does not exist": (
        "the daemon does not share this machine's files, so run without a container"
    ),
}


@dataclass(frozen=True)
class Launch:
    arguments: Sequence[str]
    flags: Sequence[Flag]
    # A ready image. Without one, the harness in `source` is added to a base.
    image: str | None
    source: Path | None
    build_arguments: Mapping[str, str]
    pull: str
    preset: str | None
    name: str | None
    setup: str = ""


def dry_run(launch: Launch) -> str:
    plan = _plan(launch, Kind())
    if launch.image:
        return shell_commands(plan, launch.image)
    recipe = _recipe(launch)
    building = redact(recipe.shell_command, find_secrets(launch.build_arguments))
    return f"{building}\n{shell_commands(plan, recipe.tag)}"


def run(launch: Launch, echo: Log) -> int:
    """The harness's exit code. Any other ending is an error, so 0 and 1 are always verdicts."""
    plan = _plan(launch, Kind())
    if plan.out:
        remove_reports(plan.out)
    hidden = (*plan.secrets, *find_secrets(launch.build_arguments))

    def log(line: str) -> None:
        echo(log_safe(redact(line, hidden)))

    _check_host(plan)
    with (
        contextlib.closing(daemon.connect()) as client,
        handling_signals(signal.default_int_handler),
    ):
        try:
            plan = _plan(launch, daemon.kind_of(client))
            for note in plan.notes:
                log(f"Note: {note}")
            code = _run_in(client, launch, plan, log)
        except (DockerException, OSError) as error:
            hints = "".join(f"; {hint}" for sign, hint in _HINTS.items() if sign in explain(error))
            message = f"could not run the container: {explain(error)}{hints}"
            raise ConformanceError(redact(message, hidden)) from None
    return _checked(code, plan)


def remove_container(name: str) -> None:
    """For when the launcher itself was killed."""
    with contextlib.closing(daemon.connect()) as client:
        for container in (name, name + HELPER):
            daemon.remove(client, container)
        setup.remove_image(client, name)


def _plan(launch: Launch, kind: Kind) -> Plan:
    return make_plan(
        launch.arguments,
        launch.flags,
        preset=launch.preset,
        name=launch.name or f"mm-conformance-{secrets.token_hex(6)}",
        setup=launch.setup,
        rootless=kind.is_rootless,
        podman=kind.is_podman,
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


def _run_in(client: docker.DockerClient, launch: Launch, plan: Plan, log: Log) -> int:
    image, recipe = _get_image(client, launch, log)
    config = client.images.get(image).attrs["Config"]
    for folder in plan.writable:
        folder.mkdir(parents=True, exist_ok=True)
    plan = with_stand_ins(client, image, plan, log)
    python, entrypoint, added = REFERENCE_PYTHON, config.get("Entrypoint"), []
    if recipe:
        volume = volume_for(client, image, recipe, plan, log)
        python, entrypoint, added = volume.python, [ENTRYPOINT], [volume.flag()]
        plan = with_defaults(plan, _as_the_dockerfile_sets(recipe, config.get("Env") or ()))
    with contextlib.ExitStack() as stack:
        if plan.setup:
            image = stack.enter_context(setup.set_up_image(client, image, python, plan, log))
            added.append(Flag("--env", f"{SETUP_VARIABLE}={setup.FOLDER}"))
        if plan.hand_back_to:
            stack.callback(_hand_back, client, image, plan)
        options = create_options([*plan.flags, *added], os.environ) | {"entrypoint": entrypoint}
        home = _home() if recipe and not options.get("read_only") else None
        return run_container(client, image, plan.arguments, options, log, archive=home)


def _get_image(client: docker.DockerClient, launch: Launch, log: Log) -> tuple[str, Build | None]:
    """With the recipe, if the image is a base that still lacks the harness."""
    if launch.image:
        pull(client, launch.image, launch.pull, log)
        return launch.image, None
    recipe = _recipe(launch)
    base = recipe.arguments.get("BASE_IMAGE")
    pull(client, base or recipe.arguments.get("PYTHON_IMAGE", PYTHON_IMAGE), launch.pull, log)
    if base and (recipe.source / INSTALLER).is_file():
        # By its id: another job on this host may move the tag.
        return str(client.images.get(base).id), recipe
    return build(client, recipe, log), None


def _as_the_dockerfile_sets(recipe: Build, of_the_base: Sequence[str]) -> dict[str, str]:
    inherited = dict(entry.partition("=")[::2] for entry in of_the_base)
    return {
        "HOME": HOME,
        "USER": "mm-conformance",
        "MM_CONFORMANCE_ENGINE_PYTHON": recipe.arguments.get("BASE_PYTHON", "python3"),
        "MM_CONFORMANCE_REFERENCE_PYTHON": REFERENCE_PYTHON,
        IMAGES_THREADS: inherited.get("OMP_NUM_THREADS", ""),
    }


def _home() -> io.BytesIO:
    """An archive of the home folder, to which any user id can write."""
    content, folder = io.BytesIO(), tarfile.TarInfo(HOME[1:])
    folder.type, folder.mode = tarfile.DIRTYPE, 0o1777
    with tarfile.open(fileobj=content, mode="w") as archive:
        archive.addfile(folder)
    return io.BytesIO(content.getvalue())


def _hand_back(client: docker.DockerClient, image: str, plan: Plan) -> None:
    """Give the calling user what a container of another user wrote."""
    folders = list(map(str, plan.writable))
    mounts = [flag for flag in plan.flags if mount_target(flag) in folders]
    command = ["-R", str(plan.hand_back_to), *filter(None, map(mount_target, mounts))]
    options: dict[str, Any] = {"entrypoint": ["chown"], "user": "0:0", "network_mode": "none"}
    run_container(client, image, command, options | create_options(mounts, {}), lambda _: None)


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

"""Runs one harness command in a container, and removes the container afterwards."""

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
from mm_conformance.container.daemon import DaemonKind, explain, handling_signals, run_container
from mm_conformance.container.dry_run import shell_commands
from mm_conformance.container.flags import DockerFlag
from mm_conformance.container.image import (
    ENTRYPOINT,
    HOME,
    PYTHON_IMAGE,
    REFERENCE_PYTHON,
    BuildRecipe,
    build,
    find_source,
    pull,
)
from mm_conformance.container.log_copy import Log
from mm_conformance.container.options import create_options, host_path, mount_target
from mm_conformance.container.plan import HELPER_SUFFIX, ContainerPlan, make_plan, with_defaults
from mm_conformance.container.presets import missing_device
from mm_conformance.container.sharing import with_stand_ins
from mm_conformance.container.volume import INSTALLER, volume_for
from mm_conformance.errors import ConformanceError
from mm_conformance.reports.escape import log_safe
from mm_conformance.reports.names import remove_reports
from mm_conformance.storage.redaction import find_secrets, redact
from mm_conformance.worker.capacity import IMAGE_THREADS_VARIABLE

_HINTS = {
    "could not select device driver": "install the NVIDIA Container Toolkit",
    "CDI device": "install the NVIDIA Container Toolkit, and run `nvidia-ctk cdi generate`",
    "bind source path does not exist": (
        "the daemon does not share this machine's files, so run without a container"
    ),
}


@dataclass(frozen=True)
class ContainerRequest:
    """What the user asked of the `container` command."""

    arguments: Sequence[str]
    """The harness command to run in the container, such as `run`, and its arguments."""
    flags: Sequence[DockerFlag]
    """The user's own `docker run` flags, from `--docker-args`."""
    image: str | None
    """An image that already holds the harness. If None, the harness is added to a base image."""
    source: Path | None
    """The checkout of the harness to add. None means the folder that it was installed from."""
    build_arguments: Mapping[str, str]
    pull: str
    """When to pull the image: `auto`, `missing`, `always` or `never`."""
    preset: str | None
    """The name of the vendor's set of device flags. None chooses it by the targets' devices."""
    name: str | None
    """The container's name. None gives the container a random name."""
    setup: str = ""
    """The user's shell commands that prepare the engine's environment before the run."""


def dry_run(request: ContainerRequest) -> str:
    """Return a shell script of `docker` commands that do the request's job, and run nothing.

    The script assumes a Docker daemon that runs as root. It builds the Dockerfile unless the
    request names a ready image. Secrets are masked.
    """
    plan = _plan(request, DaemonKind())
    if request.image:
        return shell_commands(plan, request.image)
    recipe = _recipe(request)
    building = redact(recipe.shell_command, find_secrets(request.build_arguments))
    return f"{building}\n{shell_commands(plan, recipe.tag)}"


def run(request: ContainerRequest, echo: Log) -> int:
    """Run the harness command in a container, and return the harness's exit code.

    Earlier reports in the output folder are removed first. Any ending that the harness did not
    choose, such as a failure of Docker, raises `ConformanceError`, or `KeyboardInterrupt` for a
    signal while no container runs. So the codes 0 and 1 always come from the harness. `echo`
    receives each line of output, with secrets masked.
    """
    plan = _plan(request, DaemonKind())
    if plan.out:
        remove_reports(plan.out)
    hidden = (*plan.secrets, *find_secrets(request.build_arguments))

    def log(line: str) -> None:
        echo(log_safe(redact(line, hidden)))

    _check_host(plan)
    with (
        contextlib.closing(daemon.connect()) as client,
        handling_signals(signal.default_int_handler),
    ):
        try:
            plan = _plan(request, daemon.kind_of(client))
            for note in plan.notes:
                log(f"Note: {note}")
            code = _run_in(client, request, plan, log)
        except (DockerException, OSError) as error:
            hints = "".join(f"; {hint}" for sign, hint in _HINTS.items() if sign in explain(error))
            message = f"could not run the container: {explain(error)}{hints}"
            raise ConformanceError(redact(message, hidden)) from None
    return _checked_exit_code(code, plan)


def remove_container(name: str) -> None:
    """Remove the named container, its setup container and its setup image.

    This cleans up after a launcher that was killed before it could do so itself.
    """
    with contextlib.closing(daemon.connect()) as client:
        for container in (name, name + HELPER_SUFFIX):
            daemon.remove(client, container)
        setup.remove_image(client, name)


def _plan(request: ContainerRequest, kind: DaemonKind) -> ContainerPlan:
    return make_plan(
        request.arguments,
        request.flags,
        preset=request.preset,
        name=request.name or f"mm-conformance-{secrets.token_hex(6)}",
        setup=request.setup,
        rootless=kind.is_rootless,
        podman=kind.is_podman,
    )


def _recipe(request: ContainerRequest) -> BuildRecipe:
    network = create_options(request.flags, os.environ).get("network_mode")
    return BuildRecipe(find_source(request.source), request.build_arguments, network)


def _check_host(plan: ContainerPlan) -> None:
    """Raise `ConformanceError` if this host lacks a device or a path that the plan needs."""
    if node := missing_device(plan.preset, Path("/")):
        raise ConformanceError(
            f"this host has no {plan.preset} device ({node} is missing); "
            "install its driver, or choose another runner or preset"
        )
    for flag in plan.flags:
        path = host_path(flag)
        if path and not path.exists() and path not in plan.writable:
            raise ConformanceError(f"this host has no {path}; correct or remove that {flag.name}")


def _run_in(
    client: docker.DockerClient, request: ContainerRequest, plan: ContainerPlan, log: Log
) -> int:
    """Prepare the image, run `setup` and then the harness command, and return the exit code."""
    image, recipe = _get_image(client, request, log)
    config = client.images.get(image).attrs["Config"]
    for folder in plan.writable:
        folder.mkdir(parents=True, exist_ok=True)
    plan = with_stand_ins(client, image, plan, log)
    python, entrypoint, added = REFERENCE_PYTHON, config.get("Entrypoint"), []
    if recipe:
        volume = volume_for(client, image, recipe, plan, log)
        python, entrypoint, added = volume.python, [ENTRYPOINT], [volume.flag()]
        plan = with_defaults(plan, _dockerfile_variables(recipe, config.get("Env") or ()))
    with contextlib.ExitStack() as stack:
        if plan.setup:
            image = stack.enter_context(setup.set_up_image(client, image, python, plan, log))
            added.append(DockerFlag("--env", f"{SETUP_VARIABLE}={setup.FOLDER}"))
        if plan.hand_back_to:
            stack.callback(_hand_back, client, image, plan)
        options = create_options([*plan.flags, *added], os.environ) | {"entrypoint": entrypoint}
        home = _home_archive() if recipe and not options.get("read_only") else None
        return run_container(client, image, plan.arguments, options, log, archive=home)


def _get_image(
    client: docker.DockerClient, request: ContainerRequest, log: Log
) -> tuple[str, BuildRecipe | None]:
    """Pull or build the image, and return its name or id with the recipe for adding the harness.

    A base image is returned as it is, with a recipe, so that the caller can mount the harness into
    it. The recipe is None if the image already holds the harness.
    """
    if request.image:
        pull(client, request.image, request.pull, log)
        return request.image, None
    recipe = _recipe(request)
    base = recipe.arguments.get("BASE_IMAGE")
    pull(client, base or recipe.arguments.get("PYTHON_IMAGE", PYTHON_IMAGE), request.pull, log)
    if base and (recipe.source / INSTALLER).is_file():
        # The base is named by its id, since another job on this host may move the tag.
        return str(client.images.get(base).id), recipe
    return build(client, recipe, log), None


def _dockerfile_variables(recipe: BuildRecipe, base_variables: Sequence[str]) -> dict[str, str]:
    """Return the environment variables that the Dockerfile would set on top of a base image.

    They are needed when the harness is mounted into the base image, and nothing is built.
    `base_variables` holds the base image's own variables, each as `NAME=value`.
    """
    inherited = dict(entry.partition("=")[::2] for entry in base_variables)
    return {
        "HOME": HOME,
        "USER": "mm-conformance",
        "MM_CONFORMANCE_ENGINE_PYTHON": recipe.arguments.get("BASE_PYTHON", "python3"),
        "MM_CONFORMANCE_REFERENCE_PYTHON": REFERENCE_PYTHON,
        IMAGE_THREADS_VARIABLE: inherited.get("OMP_NUM_THREADS", ""),
    }


def _home_archive() -> io.BytesIO:
    """Return a tar archive that creates an empty home folder, to which any user id can write."""
    content, folder = io.BytesIO(), tarfile.TarInfo(HOME[1:])
    folder.type, folder.mode = tarfile.DIRTYPE, 0o1777
    with tarfile.open(fileobj=content, mode="w") as archive:
        archive.addfile(folder)
    return io.BytesIO(content.getvalue())


def _hand_back(client: docker.DockerClient, image: str, plan: ContainerPlan) -> None:
    """Make the calling user the owner of the output folder and the caches, with all their files.

    The run's container has written there as another user, so a container of `image` runs `chown` as
    root.
    """
    folders = list(map(str, plan.writable))
    mounts = [flag for flag in plan.flags if mount_target(flag) in folders]
    command = ["-R", str(plan.hand_back_to), *filter(None, map(mount_target, mounts))]
    options: dict[str, Any] = {"entrypoint": ["chown"], "user": "0:0", "network_mode": "none"}
    run_container(client, image, command, options | create_options(mounts, {}), lambda _: None)


def _checked_exit_code(code: int, plan: ContainerPlan) -> int:
    """Return the container's exit code, or raise an error if the harness cannot have given it.

    `ConformanceError` is raised for a code outside 0 to 3, and for 0 or 1 if the command should
    have written results.json and did not.
    """
    if code not in (0, 1, 2, 3):
        cause = "it was killed, most often for lack of memory" if code == 137 else "see its log"
        raise ConformanceError(f"the container ended with exit code {code}: {cause}")
    if code in (0, 1) and plan.out and not (plan.out / "results.json").is_file():
        raise ConformanceError(
            f"the container ended with exit code {code} and left no results in {plan.out}; "
            "is it an mm-conformance image? An engine's own image goes in base-image"
        )
    return code

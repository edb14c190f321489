"""Runs the `setup` commands in a container of their own, which becomes the image of the run.

That container runs as root, so that it can install packages. It mounts no workspace and no cache.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from docker import DockerClient
from docker.errors import APIError

from mm_conformance.checkout.setup import SCRIPT, pack
from mm_conformance.checkout.setup_script import FAILED
from mm_conformance.container.arguments import engine_python, reference_python
from mm_conformance.container.daemon import run_container
from mm_conformance.container.flags import DockerFlag
from mm_conformance.container.image import HOME, REFERENCE_PYTHON
from mm_conformance.container.log_copy import Log
from mm_conformance.container.options import create_options
from mm_conformance.container.plan import ContainerPlan
from mm_conformance.errors import ConformanceError
from mm_conformance.protocol.codec import digest

FOLDER = Path("/mm-conformance-setup")


def image_name(container: str) -> str:
    """Return the name of the temporary image that `setup` produces for the named container."""
    return f"localhost/mm-conformance-setup:{digest(container)[:12]}"


@contextlib.contextmanager
def set_up_image(
    client: DockerClient, image: str, python: str, plan: ContainerPlan, log: Log
) -> Iterator[str]:
    """Run the plan's `setup` commands in `image`, and yield the name of the resulting image.

    `python` is any interpreter in `image`, and runs the setup script. The resulting image is
    removed when the block ends. Raise `ConformanceError` if the commands fail.
    """
    order = {
        "python": engine_python(plan.arguments),
        "references": [REFERENCE_PYTHON, *filter(None, [reference_python(plan.arguments)])],
        "workspace": None,
        "spared": [],
        "owner": create_options(plan.flags, {})["user"],
        "owned": [str(FOLDER), HOME],
    }
    options = create_options([*plan.helper_flags, DockerFlag("--entrypoint", python)], os.environ)
    repository, _, tag = (name := image_name(plan.name)).partition(":")
    problems = []

    def watch(line: str) -> None:
        if line.startswith(FAILED):
            problems.append(line.removeprefix("Error: "))
        else:
            log(line)

    try:
        with tempfile.TemporaryFile() as archive:
            pack(archive, FOLDER, plan.setup, order, plan.writable if plan.needs_copy else None)
            log("Running setup")
            code = run_container(
                client,
                image,
                ["-I", str(FOLDER / SCRIPT)],
                options,
                watch,
                archive=archive,
                on_success=lambda container: container.commit(repository, tag),
            )
        if code:
            raise ConformanceError([f"setup ended with exit code {code}", *problems][-1])
        yield name
    finally:
        remove_image(client, plan.name)


def remove_image(client: DockerClient, container: str) -> None:
    """Remove the temporary image that `setup` produced for the named container, if there is one."""
    with contextlib.suppress(APIError):
        client.api.remove_image(image_name(container), force=True, noprune=True)

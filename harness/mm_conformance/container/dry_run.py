"""Writes the `docker` commands that `container --dry-run` prints, with secrets masked."""

import json
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from mm_conformance.checkout.setup import COPY
from mm_conformance.container.flags import DockerFlag
from mm_conformance.container.image import ENTRYPOINT
from mm_conformance.container.mounts import bind
from mm_conformance.container.plan import ContainerPlan
from mm_conformance.container.setup import FOLDER, image_name
from mm_conformance.storage.redaction import redact


def shell_commands(plan: ContainerPlan, image: str) -> str:
    """Return a shell script of `docker` commands that carry out the plan in `image`."""
    lines = [f"# {' '.join(note.split())}" for note in plan.notes]
    if plan.setup:
        lines += _setting_up(plan, image)
        image = image_name(plan.name)
    lines.append(_docker_run("--rm", plan.flags, [image, *plan.arguments], plan.secrets))
    return redact("\n".join(lines), plan.secrets)


def _setting_up(plan: ContainerPlan, image: str) -> Iterator[str]:
    """Yield the shell lines that run the `setup` commands and save the result as an image."""
    yield "# The launcher also keeps Git's credentials from setup, and passes on what it exports."
    copy = f"mkdir {FOLDER}\ncp -r /mm-conformance-given {FOLDER / COPY}\ncd {FOLDER / COPY}\n"
    given = bind(Path.cwd(), Path("/mm-conformance-given"), read_only=True)
    command = [image, "-eo", "pipefail", "-c", copy + plan.setup]
    flags = [*plan.helper_flags, given]
    yield _docker_run("--entrypoint bash", flags, command, plan.secrets) + " &&"
    change, helper = f"ENTRYPOINT {json.dumps([ENTRYPOINT])}", plan.helper_name
    yield (
        shlex.join(["docker", "commit", "--change", change, helper, image_name(plan.name)]) + " &&"
    )
    yield shlex.join(["docker", "rm", helper]) + " &&"


def _docker_run(
    lead: str, flags: Sequence[DockerFlag], command: Sequence[str], secrets: Sequence[str]
) -> str:
    """Format a `docker run` command, naming variables that hold secrets without their values.

    `lead` is text to put before the flags, such as `--rm`. `command` is the image and its
    arguments.
    """
    lines = [f"docker run {lead}"]
    for flag in flags:
        value = flag.value or ""
        variable, _, content = value.partition("=")
        if flag.name == "--env" and content in secrets:
            value = variable
        elif flag.name == "--gpus" and re.fullmatch(r"device=[^=]*,[^=]*", value):
            value = f'"{value}"'
        lines.append(f"{flag.name} {shlex.quote(value)}" if value else flag.name)
    return " \\\n  ".join([*lines, shlex.join(command)])

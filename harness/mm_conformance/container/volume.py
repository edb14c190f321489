"""Installs the harness and its reference in a Docker volume, to be mounted into a base image.

A base image is the user's image that holds the engine. Base images with the same Python share a
volume.
"""

import contextlib
import datetime
import io
import os
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from docker import DockerClient
from docker.errors import APIError
from docker.utils.build import exclude_paths

from mm_conformance.checkout.archive import add_file
from mm_conformance.container.daemon import run_container
from mm_conformance.container.flags import DockerFlag
from mm_conformance.container.image import HARNESS, BuildRecipe
from mm_conformance.container.log_copy import Log
from mm_conformance.container.options import create_options
from mm_conformance.container.plan import ContainerPlan
from mm_conformance.errors import ConformanceError
from mm_conformance.protocol.codec import digest

INSTALLER = "scripts/install-volume"

_LABEL, _SOURCE = "mm-conformance", "/mm-conformance-source"
_KEPT_FOR = datetime.timedelta(days=7)
# This script prints all that a virtual environment and its wheels depend on in a base image.
_DESCRIBE_BASE = f"""
sh {_SOURCE}/scripts/install-into /tmp/probe
exec /tmp/probe/bin/python -I -c '
import os, platform, sys
print(sys._base_executable, sys.implementation.cache_tag, platform.machine(), platform.libc_ver())
print(os.path.realpath(sys.executable))'
"""


@dataclass(frozen=True)
class Volume:
    """A Docker volume in which the harness and its reference are installed."""

    name: str
    python: str
    """The path of the base image's interpreter on which the installed harness runs."""

    def flag(self, *, read_only: bool = True) -> DockerFlag:
        """Return the `docker run` flag that mounts the volume where the harness is expected."""
        mode = ":ro" if read_only else ""
        return DockerFlag("--volume", f"{self.name}:{HARNESS}{mode}")


def volume_for(
    client: DockerClient, base: str, recipe: BuildRecipe, plan: ContainerPlan, log: Log
) -> Volume:
    """Return a volume with the harness installed for the image `base`, creating it if needed.

    Base images with the same Python, architecture and C library share one volume. Each version of
    the harness's source, and each set of build arguments, gets its own volume. Both come from
    `recipe`. When a volume is created, its unused predecessors that are over a week old are
    removed. Raise `ConformanceError` if the harness cannot run or be installed in `base`.
    """
    files = _source_files(recipe.source)
    settings = {k: v for k, v in recipe.arguments.items() if not k.startswith("BASE_")}
    options = create_options([*plan.helper_flags, DockerFlag("--entrypoint", "sh")], os.environ)
    options["environment"] = options.get("environment", {}) | settings
    said: list[str] = []
    if run_container(
        client, base, ["-ec", _DESCRIBE_BASE], options, said.append, archive=_tar(files)
    ):
        problem = " ".join(said[-1:]).removeprefix("Error: ")
        raise ConformanceError(f"the harness cannot run in {base}: {problem}")
    family = digest([said[-2:], settings])[:8]
    contents = digest({name: content.hex() for name, content in files.items()})[:8]
    volume = Volume(f"{_LABEL}-{family}-{contents}", said[-1])

    earlier = client.volumes.list(filters={"label": f"{_LABEL}={family}"})
    if volume.name not in (each.name for each in earlier):
        _remove_old(client, {each.name: each.attrs["CreatedAt"] for each in earlier})
        with contextlib.suppress(APIError):  # Another job has just made the volume.
            client.volumes.create(volume.name, labels={_LABEL: family})
    options["volumes"] = [*options.get("volumes", ()), volume.flag(read_only=False).value]
    command = [f"{_SOURCE}/{INSTALLER}", str(HARNESS)]
    if run_container(client, base, command, options, log, archive=_tar(files)):
        raise ConformanceError(f"could not install the harness for {base}; the log above says why")
    return volume


def _source_files(source: Path) -> dict[str, bytes]:
    """Return the content of each file in `source` that `.dockerignore` admits, by relative path."""
    lines = (source / ".dockerignore").read_text("utf-8").splitlines()
    names = exclude_paths(str(source), [line for line in lines if line and line[0] != "#"])
    return {
        name: (source / name).read_bytes() for name in sorted(names) if (source / name).is_file()
    }


def _tar(files: Mapping[str, bytes]) -> io.BytesIO:
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for name, data in files.items():
            add_file(archive, f"{_SOURCE[1:]}/{name}", data)
    return io.BytesIO(content.getvalue())


def _remove_old(client: DockerClient, created: Mapping[str, str]) -> None:
    """Remove those volumes in `created` that are over a week old and not in use.

    Each holds gigabytes. `created` maps the name of each volume of another version of the harness
    to the time of its creation, in ISO format.
    """
    for name, time in created.items():
        if time[:10] < str(datetime.date.today() - _KEPT_FOR):
            with contextlib.suppress(APIError):  # The volume is in use.
                client.api.remove_volume(name)

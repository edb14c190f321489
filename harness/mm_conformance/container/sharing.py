"""Replaces the mounts of caches, tokens and certificates that the Docker daemon cannot see.

A daemon that runs beside a Kubernetes runner sees only the runner's `_work` folder.
"""

import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from docker import DockerClient
from docker.errors import APIError

from mm_conformance.container.daemon import remove
from mm_conformance.container.flags import DockerFlag
from mm_conformance.container.log_copy import Log
from mm_conformance.container.mounts import NAMED_FILES, bind
from mm_conformance.container.options import create_options, host_path, mount_target
from mm_conformance.container.plan import ContainerPlan
from mm_conformance.protocol.codec import digest


def with_stand_ins(
    client: DockerClient, image: str, plan: ContainerPlan, log: Log
) -> ContainerPlan:
    """Return the plan with substitutes for caches, tokens and certificates that fail to mount.

    Whether the Docker daemon can mount them is tried by creating containers of `image`. The
    substitutes lie in the GitHub job's temporary folder: an empty folder for a cache, and a copy
    for a file. Outside such a job, the plan is returned unchanged.
    """

    def sees(flags: Sequence[DockerFlag]) -> bool:
        """Return whether the daemon can create a container with these mounts."""
        try:
            container = client.containers.create(image, ["true"], **create_options(flags, {}))
        except APIError:
            return False
        remove(client, str(container.id))
        return True

    movable = [flag for flag in plan.flags if _is_movable(flag, plan)]
    if not (shared := os.environ.get("RUNNER_TEMP")) or sees(movable):
        return plan
    moved = {}
    for flag in (flag for flag in movable if not sees([flag])):
        source, target = Path(host_path(flag) or ""), Path(mount_target(flag) or "")
        stand_in = Path(shared, "mm-conformance-shared", digest(str(source))[:12])
        stand_in.parent.mkdir(exist_ok=True)
        if source.is_file():
            shutil.copy(source, stand_in)
        else:
            stand_in.mkdir(exist_ok=True)
        if source == target:
            log(f"The daemon cannot see {source}, so that cache lasts only for this job.")
        moved[flag] = bind(stand_in, target, read_only=source != target)
    return replace(
        plan,
        flags=tuple(moved.get(flag, flag) for flag in plan.flags),
        helper_flags=tuple(moved.get(flag, flag) for flag in plan.helper_flags),
    )


def _is_movable(flag: DockerFlag, plan: ContainerPlan) -> bool:
    """Return whether a flag mounts a cache, token or certificate, which may get a substitute."""
    source = host_path(flag) if flag.name == "--mount" else None
    is_cache = source in plan.writable and source != plan.out
    return is_cache or Path(mount_target(flag) or "").parent == NAMED_FILES

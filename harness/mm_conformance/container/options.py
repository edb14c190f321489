"""Turns `docker run` flags into arguments of the docker package, as Docker's own client does."""

import csv
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from docker.errors import DockerException
from docker.types import DeviceRequest, Mount, Ulimit
from docker.utils import parse_bytes

from mm_conformance.container.flags import DockerFlag
from mm_conformance.errors import InputError


def _ulimit(value: str) -> Ulimit:
    name, limits = value.split("=")
    soft, _, hard = limits.partition(":")
    return Ulimit(name=name, soft=int(soft), hard=int(hard or soft))


_SINGLE: dict[str, tuple[str, Callable[[str], object]]] = {
    "--cgroup-parent": ("cgroup_parent", str),
    "--cpus": ("nano_cpus", lambda value: round(float(value) * 1e9)),
    "--cpuset-cpus": ("cpuset_cpus", str),
    "--cpuset-mems": ("cpuset_mems", str),
    "--entrypoint": ("entrypoint", lambda value: [value]),
    "--hostname": ("hostname", str),
    "--ipc": ("ipc_mode", str),
    "--memory": ("mem_limit", parse_bytes),
    "--name": ("name", str),
    "--network": ("network_mode", str),
    "--pid": ("pid_mode", str),
    "--pids-limit": ("pids_limit", int),
    "--runtime": ("runtime", str),
    "--shm-size": ("shm_size", parse_bytes),
    "--user": ("user", str),
    "--userns": ("userns_mode", str),
    "--workdir": ("working_dir", str),
}
_REPEATED: dict[str, tuple[str, Callable[[str], object]]] = {
    "--add-host": ("extra_hosts", lambda value: value.replace("=", ":", 1)),
    "--cap-add": ("cap_add", str),
    "--cap-drop": ("cap_drop", str),
    "--device-cgroup-rule": ("device_cgroup_rules", str),
    "--dns": ("dns", str),
    "--group-add": ("group_add", str),
    "--security-opt": ("security_opt", str),
    "--ulimit": ("ulimits", _ulimit),
    "--volume": ("volumes", str),
    "--volumes-from": ("volumes_from", str),
}
_MOUNT_ALIASES = {"src": "source", "dst": "target", "destination": "target", "ro": "readonly"}


def create_options(flags: Iterable[DockerFlag], environ: Mapping[str, str]) -> dict[str, Any]:
    """Convert `docker run` flags to keyword arguments for the docker package's `create`.

    `environ` supplies the value of an `--env NAME` that gives no value. If `environ` lacks the name
    too, the variable is left out. A malformed value raises `InputError`.
    """
    options: dict[str, Any] = {}
    for flag in flags:
        try:
            _add(options, flag, environ)
        except (ValueError, OverflowError, DockerException):
            raise InputError(
                f"docker-args: cannot read {flag.name} {flag.value}; see `docker run --help`"
            ) from None
    return options


def mount_target(flag: DockerFlag) -> str | None:
    """Return the path in the container at which a flag mounts something, or else None."""
    value = flag.value or ""
    if flag.name == "--volume":
        return str(Path(value.split(":")[1 if ":" in value else 0]))
    if flag.name == "--mount":
        return str(Path(_mount_fields(value).get("target", "")))
    return str(Path(value.partition(":")[0])) if flag.name == "--tmpfs" else None


def host_path(flag: DockerFlag) -> Path | None:
    """Return the host's absolute path that a `--device`, `--volume` or `--mount` names, or None."""
    source = ""
    if flag.name == "--device" or (flag.name == "--volume" and ":" in (flag.value or "")):
        source = (flag.value or "").partition(":")[0]
    elif flag.name == "--mount":
        source = _mount_fields(flag.value or "").get("source", "")
    return Path(source) if source.startswith("/") else None


def _add(options: dict[str, Any], flag: DockerFlag, environ: Mapping[str, str]) -> None:
    name, value = flag.name, flag.value
    if value is None:
        options[name[2:].replace("-", "_")] = True
    elif name in _SINGLE:
        key, convert = _SINGLE[name]
        options[key] = convert(value)
    elif name in _REPEATED:
        key, convert = _REPEATED[name]
        options.setdefault(key, []).append(convert(value))
    elif name == "--env":
        variable, equals, content = value.partition("=")
        if equals or variable in environ:
            options.setdefault("environment", {})[variable] = (
                content if equals else environ[variable]
            )
    elif name == "--label":
        label, _, content = value.partition("=")
        options.setdefault("labels", {})[label] = content
    elif name == "--tmpfs":
        target, _, settings = value.partition(":")
        options.setdefault("tmpfs", {})[target] = settings
    elif name == "--mount":
        options.setdefault("mounts", []).append(_mount(value))
    elif name == "--gpus":
        options.setdefault("device_requests", []).append(gpu_request(value))
    elif value.startswith("/"):
        options.setdefault("devices", []).append(_device(value))
    elif "=" in value:
        request = DeviceRequest(driver="cdi", device_ids=[value])
        options.setdefault("device_requests", []).append(request)
    else:
        raise ValueError(value)


def _device(value: str) -> str:
    """Expand a `--device` value `PATH:PERMISSIONS` to `PATH:PATH:PERMISSIONS`. Keep any other."""
    source, *rest = value.split(":")
    if len(rest) == 1 and not rest[0].startswith("/"):
        return f"{source}:{source}:{rest[0]}"
    return value


def gpu_request(value: str) -> DeviceRequest:
    """Parse the value of `--gpus`, such as `all`, `2` or `device=0,1`."""
    count = None
    ids: list[str] = []
    capabilities: list[str] = []
    for field in next(csv.reader([value])):
        key, equals, setting = field.partition("=")
        if not equals and ids:
            # `--gpus "device=0,1"` has lost its quotes by now.
            ids.append(field)
        elif not equals or key == "count":
            count = -1 if (setting or key) == "all" else int(setting or key)
        elif key == "device":
            ids = setting.split(",")
        elif key == "capabilities":
            capabilities = setting.split(",")
        else:
            raise ValueError(field)
    if count is None:
        count = 0 if ids else 1
    return DeviceRequest(count=count, device_ids=ids, capabilities=[[*capabilities, "gpu"]])


def _mount_fields(value: str) -> dict[str, str]:
    pairs = (field.partition("=") for field in next(csv.reader([value])))
    return {_MOUNT_ALIASES.get(key, key): setting for key, _, setting in pairs}


def _mount(value: str) -> Mount:
    fields = _mount_fields(value)
    kind: Any = fields.pop("type", "volume")
    target, source = fields.pop("target", ""), fields.pop("source", None)
    read_only = fields.pop("readonly", "false") not in ("false", "0")
    if fields or not target or kind not in ("bind", "volume", "tmpfs"):
        raise ValueError(value)
    return Mount(target, source, type=kind, read_only=read_only)

"""Decides how the container is started: its user, folders, variables and devices.

Every folder has the same path in the container as on the host, so arguments and reports need no
translation.
"""

import csv
import io
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mm_conformance.config import DEFAULT_OUT, default_cache_dir
from mm_conformance.container.arguments import (
    REPORTING_COMMANDS,
    flags_and_values,
    target_settings,
    value_of,
)
from mm_conformance.container.flags import Flag
from mm_conformance.container.options import create_options, mount_target
from mm_conformance.container.presets import PRESETS, preset_flags, preset_for
from mm_conformance.errors import InputError
from mm_conformance.redaction import find_secrets, redact

_PASSED_ON = re.compile(
    r"HF_TOKEN|HF_ENDPOINT|HF_HUB_(?!CACHE$)\w+|(?i:https?_proxy|no_proxy)|DO_NOT_TRACK"
)
_GITHUB_VARIABLES = (
    "GITHUB_TOKEN",
    "GH_TOKEN",
    "GH_ENTERPRISE_TOKEN",
    "ACTIONS_RUNTIME_TOKEN",
    "ACTIONS_ID_TOKEN_REQUEST_TOKEN",
)
_GITHUB_TOKEN = re.compile(r"\b(gh[pousr]_\w{36}|github_pat_\w{22})")
# The image has its own. Mounting the host's over them would replace the engine under test.
_SYSTEM_FOLDERS = {
    Path("/", name)
    for name in ("", "bin", "dev", "etc", "lib", "opt", "proc", "sys", "usr", "usr/local", "var")
}
# The values of these flags are paths in the image, or no paths at all.
_NOT_HOST_PATHS = ("--engine-python", "--reference-python", "--only", "--tag", "--target")


@dataclass(frozen=True)
class Plan:
    arguments: tuple[str, ...]
    flags: tuple[Flag, ...]
    preset: str
    # Where the command writes its reports, if it is one that does.
    out: Path | None
    # Made before the start, since the daemon would make them for root.
    writable: tuple[Path, ...]
    # The calling user as the container sees it, where docker-args name another.
    hand_back_to: str | None
    secrets: tuple[str, ...] = field(repr=False)


def make_plan(
    arguments: Sequence[str],
    own: Sequence[Flag],
    *,
    preset: str | None,
    name: str,
    rootless: bool = False,
    root: Path = Path("/"),
) -> Plan:
    """`own` are the user's flags, which win. `root` is where the host's devices are found."""
    environ, cwd = os.environ, Path.cwd()
    preset = preset or _choose_preset(arguments)
    # A rootless daemon maps the container's root to the calling user.
    caller = "0:0" if rootless else f"{os.getuid()}:{os.getgid()}"
    reports = arguments[0] in REPORTING_COMMANDS and not {"-h", "--help"} & set(arguments)
    out = _absolute(value_of(arguments, "--out") or DEFAULT_OUT) if reports else None
    caches = _caches(arguments, environ, preset)
    writable = [*caches.values(), *([out] if out else [])]
    read_only = [cwd, *_paths_outside(arguments, [cwd, *writable])]

    flags = [Flag("--name", name), Flag("--init"), Flag("--shm-size", "8g")]
    flags += [Flag("--user", caller), Flag("--workdir", str(cwd))]
    flags += [_bind(path, path, read_only=True) for path in read_only]
    flags += [_bind(path, path) for path in writable]
    # actions/checkout leaves the GitHub token in .git/config.
    if repositories := [path / ".git" for path in read_only if (path / ".git").is_dir()]:
        empty = caches["MM_CONFORMANCE_CACHE_DIR"] / "empty"
        flags += [_bind(empty, path, read_only=True) for path in repositories]
        writable.append(empty)
    flags += preset_flags(preset, own, root)
    passed_on = PRESETS[preset].variables
    flags += [Flag("--env", v) for v in environ if v in passed_on or _PASSED_ON.fullmatch(v)]
    flags += [Flag("--env", f"{variable}={path}") for variable, path in caches.items()]
    flags = _last_wins([*flags, *map(_absolute_volume, own)])

    options = create_options(flags, environ)
    variables = options.get("environment", {})
    _refuse_github_token([*arguments, *(f"{k}={v}" for k, v in variables.items())], environ)
    settings = dict(value.partition("=")[::2] for _, value in flags_and_values(arguments))
    return Plan(
        arguments=tuple(arguments),
        flags=tuple(flags),
        preset=preset,
        out=out,
        writable=tuple(writable),
        hand_back_to=None if options["user"] == caller else caller,
        secrets=find_secrets(variables, settings, _stored_token(caches["HF_HOME"])),
    )


def shell_command(plan: Plan, image: str) -> str:
    """The `docker run` command that does the same, with no secret in it."""
    lines = ["docker run --rm"]
    for flag in plan.flags:
        value = flag.value or ""
        variable, _, content = value.partition("=")
        if flag.name == "--env" and content in plan.secrets:
            value = variable
        elif flag.name == "--gpus" and re.fullmatch(r"device=[^=]*,[^=]*", value):
            value = f'"{value}"'
        lines.append(f"{flag.name} {shlex.quote(value)}" if value else flag.name)
    lines.append(shlex.join([image, *plan.arguments]))
    return redact(" \\\n  ".join(lines), plan.secrets)


def _choose_preset(arguments: Sequence[str]) -> str:
    if arguments[0] not in ("run", "record"):
        return "cpu"
    presets = set()
    for device in filter(None, target_settings(arguments, "device")):
        if (preset := preset_for(device)) is None:
            raise InputError(
                f"device {device!r} has no preset; choose a preset ({', '.join(PRESETS)}) "
                "and add the vendor's flags as docker-args"
            )
        presets.add(preset)
    accelerators = sorted(presets - {"cpu"})
    if len(accelerators) > 1:
        raise InputError(
            f"the targets need several presets ({', '.join(accelerators)}); choose one target"
        )
    return accelerators[0] if accelerators else "cpu"


def _absolute(path: str | Path) -> Path:
    return Path(os.path.normpath(Path(path).absolute()))


def _caches(arguments: Sequence[str], environ: Mapping[str, str], preset: str) -> dict[str, Path]:
    """The folders that outlive the container, by the variable that names each."""
    user_cache = environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    models = environ.get("HF_HOME") or Path(user_cache, "huggingface")
    caches = {
        "HF_HOME": models,
        "HF_HUB_CACHE": environ.get("HF_HUB_CACHE") or Path(models, "hub"),
        "MM_CONFORMANCE_CACHE_DIR": value_of(arguments, "--cache-dir") or default_cache_dir(),
    }
    if preset == "qaic" and environ.get("QEFF_HOME"):
        caches["QEFF_HOME"] = environ["QEFF_HOME"]
    return {variable: _absolute(Path(path).expanduser()) for variable, path in caches.items()}


def _stored_token(hugging_face_home: Path) -> dict[str, str]:
    try:
        return {"token": (hugging_face_home / "token").read_text(errors="replace").strip()}
    except OSError:
        return {}


def _paths_outside(arguments: Sequence[str], mounted: Sequence[Path]) -> Iterator[Path]:
    # The runner keeps credentials in RUNNER_TEMP.
    too_wide = {*_SYSTEM_FOLDERS, Path("/tmp"), Path.home(), Path(os.getenv("RUNNER_TEMP", "/"))}
    for flag, value in flags_and_values(arguments[1:]):
        path = _absolute(value)
        # os.path.exists, unlike Path.exists, also copes with a long prompt or option.
        if flag in _NOT_HOST_PATHS or not os.path.exists(path):  # noqa: PTH110
            continue
        if path.is_symlink() and any(path.is_relative_to(folder) for folder in mounted):
            path = path.resolve()
        # A case's assets lie beside it.
        if path.is_file() and path.parent not in too_wide:
            path = path.parent
        if not any(path.is_relative_to(folder) for folder in mounted):
            yield path


def _bind(source: Path, target: Path, *, read_only: bool = False) -> Flag:
    if target in _SYSTEM_FOLDERS:
        raise InputError(f"{target} would hide the image's own; keep your files in a folder below")
    # Unlike --volume, this fails where the daemon's host lacks the source.
    fields = ["type=bind", f"source={source}", f"target={target}"] + ["readonly"] * read_only
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(fields)
    return Flag("--mount", text.getvalue())


def _absolute_volume(flag: Flag) -> Flag:
    if flag.name == "--volume" and flag.value and flag.value.startswith("."):
        source, colon, rest = flag.value.partition(":")
        return Flag(flag.name, f"{_absolute(source)}{colon}{rest}")
    return flag


def _last_wins(flags: Sequence[Flag]) -> list[Flag]:
    def subject(flag: Flag) -> object:
        if flag.name == "--env":
            return flag.name, (flag.value or "").partition("=")[0]
        if flag.name in ("--user", "--shm-size", "--runtime"):
            return flag.name
        return mount_target(flag) or flag

    kept = {subject(flag): flag for flag in flags}
    if Flag("--ipc", "host") in kept:
        del kept["--shm-size"]
    return list(kept.values())


def _refuse_github_token(texts: Sequence[str], environ: Mapping[str, str]) -> None:
    tokens = set(find_secrets()) & {environ.get(name, "") for name in _GITHUB_VARIABLES}
    for text in texts:
        name = text.partition("=")[0]
        holds_one = _GITHUB_TOKEN.search(text) or any(token in text for token in tokens)
        if name in _GITHUB_VARIABLES or holds_one:
            raise InputError(
                "a GitHub token may not enter the container, where the code under test could "
                "read it; remove it from docker-args and the command's arguments"
            )

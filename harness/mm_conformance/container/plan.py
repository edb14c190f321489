"""Decides how the container is started: its user, folders, variables and devices."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from mm_conformance.checkout.commit import COMMIT_VARIABLE, as_variable, current_commit
from mm_conformance.container.arguments import (
    REPORTING_COMMANDS,
    TARGET_COMMANDS,
    flags_and_values,
    paths_of_the_config,
    target_settings,
    value_of,
)
from mm_conformance.container.flags import DockerFlag
from mm_conformance.container.mounts import absolute, bind, caches, named_files, paths_outside
from mm_conformance.container.options import create_options, mount_target
from mm_conformance.container.presets import (
    PRESETS,
    for_podman,
    passed_variables,
    preset_flags,
    preset_for,
)
from mm_conformance.errors import InputError
from mm_conformance.settings.config import DEFAULT_OUT
from mm_conformance.storage.redaction import find_secrets

HELPER_SUFFIX = "-setup"
"""The suffix in the name of a helper container, which installs things before the run."""
_PASSED_ON = re.compile(
    r"(HF|HUGGING_FACE_HUB)_TOKEN|HF_ENDPOINT|HF_HUB_(?!CACHE$)\w+|TRANSFORMERS_OFFLINE"
    r"|(?i:https?_proxy|no_proxy)|DO_NOT_TRACK|GITHUB_ACTIONS"
)
_GITHUB_VARIABLES = (
    "GITHUB_TOKEN",
    "GH_TOKEN",
    "GH_ENTERPRISE_TOKEN",
    "ACTIONS_RUNTIME_TOKEN",
    "ACTIONS_ID_TOKEN_REQUEST_TOKEN",
)
_GITHUB_TOKEN = re.compile(r"\b(gh[pousr]_\w{36}|github_pat_\w{22})")


@dataclass(frozen=True)
class ContainerPlan:
    """Everything that has been decided about how to start the container for one harness command."""

    name: str
    arguments: tuple[str, ...]
    flags: tuple[DockerFlag, ...]
    """The `docker run` flags of the container that runs the harness command.

    The launcher adds the harness's volume and the variable for `setup` to them, where needed.
    """
    helper_flags: tuple[DockerFlag, ...]
    """The `docker run` flags of the helper containers, which install things before the run. They
    run as root with the devices and the user's flags, but without the workspace or the caches.
    """
    setup: str
    """The shell commands to run before the harness: first the preset's, and then the user's."""
    needs_copy: bool
    """Whether `setup` gets a copy of the checkout, which only the user's commands need."""
    preset: str
    out: Path | None
    """The folder to which the command writes its reports, or None if it writes no reports."""
    writable: tuple[Path, ...]
    """The host's folders to create before the start, since the daemon would make root their owner.
    They are the caches, the output folder, and an empty folder that hides `.git`.
    """
    hand_back_to: str | None
    """The calling user's `uid:gid` in the container, who is given the written files afterwards. It
    is None unless docker-args make the container run as another user.
    """
    notes: tuple[str, ...]
    """Warnings for the user about paths that the config file names and that are not mounted."""
    secrets: tuple[str, ...] = field(repr=False)
    """The texts to mask in everything that is printed."""

    @property
    def helper_name(self) -> str:
        return self.name + HELPER_SUFFIX


def make_plan(
    arguments: Sequence[str],
    own: Sequence[DockerFlag],
    *,
    preset: str | None,
    name: str,
    setup: str = "",
    rootless: bool = False,
    podman: bool = False,
    root: Path = Path("/"),
) -> ContainerPlan:
    """Decide the flags, mounts and variables of the container that runs the command `arguments`.

    `own` holds the user's `docker run` flags, which override the defaults. `preset` names a
    vendor's set of device flags, and None chooses one by the targets' devices. `name` is the
    container's name, and `setup` holds the user's shell commands to run first. `rootless` and
    `podman` describe the daemon. The host's devices are looked up below `root`.

    Raise `InputError` if no single preset suits the targets, if `setup` is given for a command that
    starts no engine, or if the arguments, `setup` or the variables hold a GitHub token.
    """
    environ, cwd = os.environ, Path.cwd()
    runs_target = arguments[0] in TARGET_COMMANDS
    if setup and not runs_target:
        raise InputError(f"setup: {arguments[0]} starts no engine; leave setup out")
    preset = preset or (_choose_preset(arguments) if runs_target else "cpu")
    # A rootless daemon maps the container's root to the calling user.
    caller = "0:0" if rootless else f"{os.getuid()}:{os.getgid()}"
    reports = arguments[0] in REPORTING_COMMANDS and not {"-h", "--help"} & set(arguments)
    folder = absolute(value_of(arguments, "--out") or DEFAULT_OUT)
    kept = caches(arguments, environ, preset)
    writable = [*kept.values(), folder] if reports or runs_target else [*kept.values()]
    read_only = [cwd, *paths_outside(arguments, [cwd, *writable])]

    folders = [bind(path, path, read_only=True) for path in read_only]
    folders += [bind(path, path) for path in writable]
    # actions/checkout leaves the GitHub token in .git/config.
    places = [*(path / ".git" for path in read_only), *cwd.glob("*/.git")]
    if repositories := list(filter(os.path.isdir, places)):
        empty = kept["MM_CONFORMANCE_CACHE_DIR"] / "empty"
        folders += [bind(empty, path, read_only=True) for path in repositories]
        writable.append(empty)
    folders += [DockerFlag("--env", f"{variable}={path}") for variable, path in kept.items()]
    if runs_target and (commit := current_commit()):
        folders.append(DockerFlag("--env", f"{COMMIT_VARIABLE}={as_variable(commit)}"))

    common = [DockerFlag("--init"), DockerFlag("--shm-size", "8g")]
    common += preset_flags(preset, own, environ, root, with_groups=not rootless)
    common += list(passed_variables(preset, [*common, *own], environ, root))
    common += [DockerFlag("--env", name) for name in environ if _PASSED_ON.fullmatch(name)]
    common += [*named_files(environ), *map(_absolute_volume, own)]
    common = list(for_podman(common)) if podman else common
    start = [
        DockerFlag("--name", name),
        DockerFlag("--user", caller),
        DockerFlag("--workdir", str(cwd)),
    ]
    flags = _last_wins([*start, *folders, *common])
    as_helper = [
        DockerFlag("--name", name + HELPER_SUFFIX),
        DockerFlag("--user", "0:0"),
        DockerFlag("--workdir", "/"),
    ]

    options = create_options(flags, environ)
    variables = options.get("environment", {})
    given = [*arguments, setup, *(f"{name}={value}" for name, value in variables.items())]
    _refuse_github_token(given, environ)
    settings = dict(value.partition("=")[::2] for _, value in flags_and_values(arguments))
    token = _stored_token(Path(environ.get("HF_TOKEN_PATH") or kept["HF_HOME"] / "token"))
    loads_model = runs_target or arguments[0] == "score"
    return ContainerPlan(
        name=name,
        arguments=tuple(arguments),
        flags=tuple(flags),
        helper_flags=tuple(f for f in _last_wins([*common, *as_helper]) if f.name != "--read-only"),
        setup=PRESETS[preset].setup + setup if runs_target else setup,
        needs_copy=bool(setup),
        preset=preset,
        out=folder if reports else None,
        writable=tuple(writable),
        hand_back_to=None if options["user"] == caller else caller,
        notes=tuple(_unmounted_notes(arguments, flags)) if loads_model else (),
        secrets=find_secrets(variables, settings, token),
    )


def with_defaults(plan: ContainerPlan, variables: Mapping[str, str]) -> ContainerPlan:
    """Return the plan with these environment variables added, unless its flags already set them."""
    defaults = [DockerFlag("--env", f"{name}={value}") for name, value in variables.items()]
    return replace(
        plan,
        flags=tuple(_last_wins([*defaults, *plan.flags])),
        helper_flags=tuple(_last_wins([*defaults, *plan.helper_flags])),
    )


def _choose_preset(arguments: Sequence[str]) -> str:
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


def _stored_token(file: Path) -> dict[str, str]:
    """Return the Hugging Face token in `file` under the key `token`, or {} if it is unreadable."""
    try:
        return {"token": file.expanduser().read_text(errors="replace").strip()}
    except OSError:
        return {}


def _unmounted_notes(arguments: Sequence[str], flags: Sequence[DockerFlag]) -> Iterator[str]:
    """Yield a warning for each existing path in the config file that the `flags` do not mount.

    Such paths are not mounted automatically, since a pull request can edit the config file.
    """
    mounted = list(filter(None, map(mount_target, flags)))
    for path in dict.fromkeys(path.resolve() for path in paths_of_the_config(arguments)):
        if not any(map(path.is_relative_to, mounted)):
            yield (
                f"{path}, which the config file names, is not mounted. "
                f"Add `-v {path}:{path}:ro` to docker-args."
            )


def _absolute_volume(flag: DockerFlag) -> DockerFlag:
    if flag.name == "--volume" and flag.value and flag.value.startswith("."):
        source, colon, rest = flag.value.partition(":")
        return DockerFlag(flag.name, f"{absolute(source)}{colon}{rest}")
    return flag


def _last_wins(flags: Sequence[DockerFlag]) -> list[DockerFlag]:
    """Keep only the last of the flags that are equal, or set the same variable or mount point.

    The same goes for repeats of `--name`, `--user`, `--shm-size`, `--runtime` and `--ipc`.
    `--shm-size` is dropped altogether if `--ipc host` remains.
    """

    def subject(flag: DockerFlag) -> object:
        if flag.name == "--env":
            return flag.name, (flag.value or "").partition("=")[0]
        if flag.name in ("--name", "--user", "--shm-size", "--runtime", "--ipc"):
            return flag.name
        return mount_target(flag) or flag

    kept = {subject(flag): flag for flag in flags}
    if kept.get("--ipc") == DockerFlag("--ipc", "host"):
        kept.pop("--shm-size", None)
    return list(kept.values())


def _refuse_github_token(texts: Sequence[str], environ: Mapping[str, str]) -> None:
    """Raise `InputError` if any of the texts, which enter the container, holds a GitHub token."""
    tokens = set(find_secrets()) & {environ.get(name, "") for name in _GITHUB_VARIABLES}
    for text in texts:
        name = text.partition("=")[0]
        holds_one = _GITHUB_TOKEN.search(text) or any(token in text for token in tokens)
        if name in _GITHUB_VARIABLES or holds_one:
            raise InputError(
                "a GitHub token may not enter the container, where the code under test could "
                "read it; remove it from docker-args, setup and the command's arguments"
            )

"""Runs the user's `setup` commands, and writes the engine's environment to `prepared.json`.

This script uses only the standard library, since a base image has no harness. It reads its settings
from `order.json` in its own folder:
    python: The target's interpreter, or null if the user named none.
    references: The interpreters whose packages the commands must not change.
    workspace: A folder that the commands must not change, or null.
    spared: The paths within those guarded folders that may change after all.
    owner: The user who is given the `owned` folders at the end, or null.
    owned: The folders to give to `owner`.
"""

import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import venv
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

FAILED = "Error: setup "
"""The start of the script's last line of output when the setup has failed."""

_FOLDER = Path(__file__).parent
_SHELL = r"""
/usr/bin/env -0 >"$0/before"
trap 'printf %s "$BASH_COMMAND" >"$0/failed"' ERR
exit() { local code=${1-$?}; /usr/bin/env -0 >"$0/after"; builtin exit "$code"; }
. "$0/commands"
exit 0
"""
_WRAPPERS = {
    "python": 'exec {python} "$@"',
    "python3": 'exec {python} "$@"',
    "pip": '{python} -c "import pip" 2>/dev/null && exec {python} -m pip "$@"\n'
    'exec {pip} --python {python} "$@"',
    "uv": '[ -n "$VIRTUAL_ENV" ] || export UV_SYSTEM_PYTHON=1\nexec {uv} "$@"',
}
# These variables are pointed at private files. With the runner's own files, the commands could
# set the outputs and the environment of the GitHub step.
_GITHUB_STEP_FILES = (
    "GITHUB_OUTPUT",
    "GITHUB_ENV",
    "GITHUB_PATH",
    "GITHUB_STATE",
    "GITHUB_STEP_SUMMARY",
)
_SHELL_VARIABLES = ("_", "PWD", "OLDPWD", "SHLVL")
_PRINT_FOLDERS = "import json, site, sys; print(json.dumps([sys.prefix, site.getsitepackages()]))"


class _Failure(Exception):
    """A failure of the user's `setup` commands. The message is printed after "Error: setup "."""

    pass


def _set_up(order: dict[str, Any]) -> None:
    """Run the user's `setup` commands, check what they changed, and write `prepared.json`.

    `order` holds the settings from `order.json`. The written file gives the engine's interpreter,
    and the variables that the commands changed. Raise `_Failure` if the commands fail, or change
    the reference's site-packages or the workspace outside the paths that `order` spares.
    """
    name = order["python"] or os.environ.get("MM_CONFORMANCE_ENGINE_PYTHON") or sys.executable
    if not (python := shutil.which(os.path.expanduser(name))):  # noqa: PTH111
        raise _Failure(f"cannot start: the engine's interpreter {name} is not a program.")
    python = str(Path(python).absolute())
    prefix, folders = _environment_folders(python)
    references = dict(
        map(_environment_folders, filter(None, map(shutil.which, order["references"])))
    )
    if prefix in references:
        python, prefix = _layer_on(folders)
    guarded = {folder: "the reference" for each in references.values() for folder in each}
    guarded |= {order["workspace"]: "the runner's workspace"} if order["workspace"] else {}
    spared = {prefix, *order["spared"]}
    stamps = {folder: dict(_stamps(folder, spared)) for folder in guarded}

    if order["owner"]:  # In a base image, the home folder is new.
        Path.home().mkdir(parents=True, exist_ok=True)
    before, after = _run_commands(_variables_for(python, prefix))

    for folder, what in guarded.items():
        if changed := stamps[folder].items() ^ dict(_stamps(folder, spared)).items():
            path, _ = min(changed)
            raise _Failure(
                f"changed {path}, which belongs to {what}. Let it write to its own folder, "
                "and install into the engine's interpreter."
            )
    first, last = (shutil.which("python3", path=each.get("PATH")) for each in (before, after))
    is_activated = last and last != first and not order["python"]
    names = sorted({*before, *after} - {*_SHELL_VARIABLES})
    variables = {name: after.get(name) for name in names if after.get(name) != before.get(name)}
    left = {"python": last if is_activated else python, "variables": variables}
    (_FOLDER / "prepared.json").write_text(json.dumps(left), "utf-8")


def _environment_folders(python: str) -> tuple[str, list[str]]:
    """Return the root folder of an interpreter's environment, and its site-packages folders."""
    answer = subprocess.check_output([python, "-I", "-c", _PRINT_FOLDERS], stdin=subprocess.DEVNULL)
    prefix, folders = json.loads(answer.splitlines()[-1])
    return os.path.realpath(prefix), folders


def _layer_on(folders: list[str]) -> tuple[str, str]:
    """Create a virtual environment that also sees the packages in `folders`.

    Return its interpreter and its root folder. A target that shares the reference's environment
    gets such a layer, so that `setup` can install packages without changing the reference.
    """
    venv.create(_FOLDER / "engine", symlinks=True)
    python = str(_FOLDER / "engine/bin/python")
    prefix, own = _environment_folders(python)
    lines = (f"import site; site.addsitedir({folder!r})\n" for folder in folders)
    Path(own[0], "~reference.pth").write_text("".join(lines), "utf-8")
    return python, prefix


def _variables_for(python: str, prefix: str) -> dict[str, str]:
    """Return environment variables under which `python`, `pip` and `uv pip` act on the target.

    The result is a whole environment, built on this process's. `python` is the target's
    interpreter, and `prefix` is the root of its environment. The wrapper scripts that the returned
    PATH needs are written too.
    """
    variables = {name: value for name, value in os.environ.items() if name != "VIRTUAL_ENV"}
    path = f"{Path(python).parent}:{variables.get('PATH', os.defpath)}"
    real = {name: shutil.which(name, path=path) for name in ("pip", "uv")}
    named = {name: shlex.quote(found or f"no-{name}-installed") for name, found in real.items()}
    (wrappers := _FOLDER / "bin").mkdir()
    for name, lines in {**_WRAPPERS, "pip3": _WRAPPERS["pip"]}.items():
        if name != "uv" or real["uv"]:
            text = lines.format(python=shlex.quote(python), **named)
            (wrappers / name).write_text(f"#!/bin/sh\n{text}\n", "utf-8")
            (wrappers / name).chmod(0o755)
    variables["PATH"] = f"{wrappers}:{path}"
    variables |= {name: str(_FOLDER / name) for name in _GITHUB_STEP_FILES}
    if Path(prefix, "pyvenv.cfg").exists():
        variables["VIRTUAL_ENV"] = prefix
    if (_FOLDER / "checkout").is_dir():
        variables["GITHUB_WORKSPACE"] = str(_FOLDER / "checkout")
    return variables | {"PYTHONUNBUFFERED": "1"}


def _run_commands(variables: dict[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Run the `setup` commands in bash, and return the shell's variables before and after.

    The variables after include what the commands wrote to GITHUB_ENV and GITHUB_PATH. Raise
    `_Failure` if the commands fail or end with `exec`. Processes that the commands leave running in
    the shell's process group are killed.
    """
    copy = _FOLDER / "checkout"
    shell = subprocess.Popen(
        ["bash", "--noprofile", "--norc", "-e", "-o", "pipefail", "-c", _SHELL, _FOLDER],
        cwd=copy if copy.is_dir() else _FOLDER,
        env=variables,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        code = shell.wait()
    finally:
        with contextlib.suppress(OSError):
            os.killpg(shell.pid, signal.SIGKILL)
    if code:
        last = " ".join(_read_and_delete("failed").split())
        place = f" at `{last[:300]}`" if last and not last.startswith(('. "$0', "builtin")) else ""
        raise _Failure(f"failed with exit code {code}{place}. Its output is in the log.")
    before, after = (
        dict(entry.partition("=")[::2] for entry in _read_and_delete(name).split("\0") if entry)
        for name in ("before", "after")
    )
    if not after:
        raise _Failure("ended with `exec`, which loses what it has exported. Leave that word out.")
    added = reversed(_read_and_delete("GITHUB_PATH").splitlines())
    path = ":".join([*filter(None, added), after.get("PATH", "")])
    return before, after | {"PATH": path} | dict(_assignments(_read_and_delete("GITHUB_ENV")))


def _assignments(text: str) -> Iterator[tuple[str, str]]:
    """Yield the names and values in a GITHUB_ENV file, from `NAME=value` or `NAME<<END` entries."""
    for match in re.finditer(r"(?m)^(\w+)(?:=(.*)|<<(.+)\n((?s:.*?))\n\3)$", text):
        yield match[1], match[2] or match[4] or ""


def _read_and_delete(name: str) -> str:
    """Return the text of a file that the shell wrote, or an empty text if there is no such file.

    The file is deleted, since it may hold secrets.
    """
    path = _FOLDER / name
    text = os.fsdecode(path.read_bytes()) if path.exists() else ""
    path.unlink(missing_ok=True)
    return text


def _stamps(folder: str, spared: Collection[str]) -> Iterator[tuple[str, tuple[int, int, int]]]:
    """Yield each file below `folder` with its inode, size and modification time, to detect edits.

    The paths in `spared` are skipped, and so are `__pycache__` and `.git`.
    """
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name in ("__pycache__", ".git") or entry.path in spared:
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from _stamps(entry.path, spared)
            else:
                # The ctime is left out: it changes when uv links the file into another environment.
                status = entry.stat(follow_symlinks=False)
                yield entry.path, (status.st_ino, status.st_size, status.st_mtime_ns)


def _main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    order = json.loads((_FOLDER / "order.json").read_bytes())
    try:
        _set_up(order)
    except _Failure as failure:
        problem = str(failure)
    except (OSError, subprocess.CalledProcessError) as error:
        problem = f"cannot start: {error}"
    except KeyboardInterrupt:
        problem = "was interrupted."
    else:
        if order["owner"]:
            subprocess.run(["chown", "-R", "-f", order["owner"], *order["owned"]], check=False)
        return 0
    print(f"\n{FAILED}{problem}")
    return 3


if __name__ == "__main__":
    sys.exit(_main())

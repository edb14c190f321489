"""Runs the `setup` commands in its own folder, and writes down what the engine is to start with.

A script for any Python: in a base image, there is no harness. `order.json` gives `python`, the
target's if the user named it; `references`, interpreters that must not change; `workspace`, a
folder that must not, but for those `spared`; and `owner`, who is then given the `owned` folders.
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
"""Starts the last line, if something has gone wrong."""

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
# The runner's own would let the commands speak for the step.
_OF_THE_STEP = ("GITHUB_OUTPUT", "GITHUB_ENV", "GITHUB_PATH", "GITHUB_STATE", "GITHUB_STEP_SUMMARY")
_OF_THE_SHELL = ("_", "PWD", "OLDPWD", "SHLVL")
_PLACES = "import json, site, sys; print(json.dumps([sys.prefix, site.getsitepackages()]))"


class _Failure(Exception):
    pass


def _set_up(order: dict[str, Any]) -> None:
    name = order["python"] or os.environ.get("MM_CONFORMANCE_ENGINE_PYTHON") or sys.executable
    if not (python := shutil.which(os.path.expanduser(name))):  # noqa: PTH111
        raise _Failure(f"cannot start: the engine's interpreter {name} is no program.")
    python = str(Path(python).absolute())
    prefix, folders = _places(python)
    references = dict(map(_places, filter(None, map(shutil.which, order["references"]))))
    if prefix in references:
        python, prefix = _layer_on(folders)
    guarded = {folder: "the reference" for each in references.values() for folder in each}
    guarded |= {order["workspace"]: "the runner's workspace"} if order["workspace"] else {}
    spared = {prefix, *order["spared"]}
    stamps = {folder: dict(_stamps(folder, spared)) for folder in guarded}

    before, after = _run_commands(_variables_for(python, prefix))

    for folder, what in guarded.items():
        for path, _ in sorted(stamps[folder].items() ^ dict(_stamps(folder, spared)).items()):
            raise _Failure(
                f"changed {path}, which belongs to {what}. Let it write to its own folder, "
                "and install into the engine's interpreter."
            )
    first, last = (shutil.which("python3", path=each.get("PATH")) for each in (before, after))
    is_activated = last and last != first and not order["python"]
    names = sorted({*before, *after} - {*_OF_THE_SHELL})
    variables = {name: after.get(name) for name in names if after.get(name) != before.get(name)}
    left = {"python": last if is_activated else python, "variables": variables}
    (_FOLDER / "prepared.json").write_text(json.dumps(left), "utf-8")


def _places(python: str) -> tuple[str, list[str]]:
    """An interpreter's environment, and the folders of its packages."""
    answer = subprocess.check_output([python, "-I", "-c", _PLACES], stdin=subprocess.DEVNULL)
    prefix, folders = json.loads(answer.splitlines()[-1])
    return os.path.realpath(prefix), folders


def _layer_on(folders: list[str]) -> tuple[str, str]:
    """For a target that shares the reference's environment: one of its own, which sees that."""
    venv.create(_FOLDER / "engine", symlinks=True)
    python = str(_FOLDER / "engine/bin/python")
    prefix, own = _places(python)
    lines = (f"import site; site.addsitedir({folder!r})\n" for folder in folders)
    Path(own[0], "~reference.pth").write_text("".join(lines), "utf-8")
    return python, prefix


def _variables_for(python: str, prefix: str) -> dict[str, str]:
    """With which `python`, `pip` and `uv pip` are the target's."""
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
    variables |= {name: str(_FOLDER / name) for name in _OF_THE_STEP}
    if Path(prefix, "pyvenv.cfg").exists():
        variables["VIRTUAL_ENV"] = prefix
    if (_FOLDER / "checkout").is_dir():
        variables["GITHUB_WORKSPACE"] = str(_FOLDER / "checkout")
    return variables | {"PYTHONUNBUFFERED": "1"}


def _run_commands(variables: dict[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the shell's variables before and after. What the commands have started is ended."""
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
        last = " ".join(_taken("failed").split())
        place = f" at `{last[:300]}`" if last and not last.startswith(('. "$0', "builtin")) else ""
        raise _Failure(f"failed with exit code {code}{place}. Its output is in the log.")
    before, after = (
        dict(entry.partition("=")[::2] for entry in _taken(name).split("\0") if entry)
        for name in ("before", "after")
    )
    if not after:
        raise _Failure("ended with `exec`, which loses what it has exported. Leave that word out.")
    added = reversed(_taken("GITHUB_PATH").splitlines())
    path = ":".join([*filter(None, added), after.get("PATH", "")])
    return before, after | {"PATH": path} | dict(_assignments(_taken("GITHUB_ENV")))


def _assignments(text: str) -> Iterator[tuple[str, str]]:
    """In either form that GITHUB_ENV takes."""
    for match in re.finditer(r"(?m)^(\w+)(?:=(.*)|<<(.+)\n((?s:.*?))\n\3)$", text):
        yield match[1], match[2] or match[4] or ""


def _taken(name: str) -> str:
    """A file of the shell's, which is removed, since it may hold secrets."""
    path = _FOLDER / name
    text = os.fsdecode(path.read_bytes()) if path.exists() else ""
    path.unlink(missing_ok=True)
    return text


def _stamps(folder: str, spared: Collection[str]) -> Iterator[tuple[str, tuple[int, int, int]]]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name in ("__pycache__", ".git") or entry.path in spared:
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from _stamps(entry.path, spared)
            else:
                # Not the time of change: uv links one file into many environments.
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

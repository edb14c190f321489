"""Reads `docker run` flags as people paste them from a vendor's page."""

import difflib
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from mm_conformance.errors import InputError


@dataclass(frozen=True)
class DockerFlag:
    """One `docker run` flag under its long name. `value` is None for a switch such as `--init`."""

    name: str
    value: str | None = None


_SWITCHES = {"--privileged", "--init", "--read-only"}
_WITH_VALUE = {
    "--add-host",
    "--cap-add",
    "--cap-drop",
    "--cgroup-parent",
    "--cpus",
    "--cpuset-cpus",
    "--cpuset-mems",
    "--device",
    "--device-cgroup-rule",
    "--dns",
    "--env",
    "--env-file",
    "--gpus",
    "--group-add",
    "--hostname",
    "--ipc",
    "--label",
    "--memory",
    "--mount",
    "--network",
    "--pid",
    "--pids-limit",
    "--runtime",
    "--security-opt",
    "--shm-size",
    "--tmpfs",
    "--ulimit",
    "--user",
    "--userns",
    "--volume",
    "--volumes-from",
}
# Vendors' pages start a server or a shell. These flags mean nothing to a batch job.
_IGNORED_SWITCHES = {"--interactive", "--tty", "--rm"}
_IGNORED_WITH_VALUE = {"--publish", "--name"}
_REFUSED = {
    "--detach": "the launcher waits for the verdict",
    "--entrypoint": "the entrypoint is mm-conformance",
    "--restart": "a run is never repeated",
    "--workdir": "the container works in the current folder",
}
_ALIASES = {
    "-d": "--detach",
    "-e": "--env",
    "-h": "--hostname",
    "-i": "--interactive",
    "-it": "--tty",
    "-itd": "--detach",
    "-l": "--label",
    "-m": "--memory",
    "-p": "--publish",
    "-t": "--tty",
    "-ti": "--tty",
    "-u": "--user",
    "-v": "--volume",
    "-w": "--workdir",
    "--net": "--network",
}
_VARIABLE = re.compile(r"\$(?:\{(\w+)(?:(:?-)((?:[^{}]|\{\w+\})*))?\}|([A-Za-z_]\w*)|\{)")


def split_words(text: str, source: str) -> list[str]:
    """Split text into words as a shell does, joining lines that end in a backslash.

    `source` names the option that gave the text, for the error about bad quoting.
    """
    try:
        return shlex.split(re.sub(r"\\[ \t]*\r?\n", " ", text))
    except ValueError as error:
        raise InputError(f"{source}: {str(error).lower()}; quote it as for a shell") from None


def parse_flags(text: str, environ: Mapping[str, str]) -> tuple[DockerFlag, ...]:
    """Parse the text of `--docker-args` into flags, expanding variables from `environ`.

    Flags that mean nothing to a batch job, such as `-it`, are dropped. An `--env-file` is read, and
    becomes one `--env` for each variable. An unknown or unsupported flag raises `InputError`.
    """
    if "$(" in text or "`" in text:
        raise InputError("docker-args: commands such as $(...) are not run; write their result")
    words = iter(split_words(text, "docker-args"))
    flags: list[DockerFlag] = []
    for word in words:
        name, value = _name_and_value(word)
        if name in _SWITCHES | _IGNORED_SWITCHES:
            if value not in (None, "true"):
                raise InputError(f"docker-args: {name} takes no value; leave it out instead")
            if name in _SWITCHES:
                flags.append(DockerFlag(name))
            continue
        if value is None:
            value = next(words, "")
        if not value or value.startswith("--"):
            raise InputError(f"docker-args: {name} needs a value")
        if name == "--env-file":
            flags.extend(_read_env_file(Path(_expand(value, environ))))
        elif name in _WITH_VALUE:
            flags.append(DockerFlag(name, _expand(value, environ)))
    return tuple(flags)


def _name_and_value(word: str) -> tuple[str, str | None]:
    """Return a flag's long name, and the value attached to the word or None if there is none.

    Raise `InputError` if the word is no flag, or is a flag that is unknown or not supported.
    """
    if not word.startswith("-"):
        shown = word.partition("=")[0]
        raise InputError(
            f"docker-args: {shown!r} is not a flag; "
            "paste only what stands between `docker run` and the image"
        )
    name, equals, value = word.partition("=")
    if name not in _ALIASES and _ALIASES.get(word[:2]) in _WITH_VALUE | _IGNORED_WITH_VALUE:
        name, equals, value = word[:2], "=", word[2:]
    name = _ALIASES.get(name, name)
    if name in _REFUSED:
        raise InputError(f"docker-args: remove {name}: {_REFUSED[name]}")
    known = _SWITCHES | _WITH_VALUE
    if name not in known | _IGNORED_SWITCHES | _IGNORED_WITH_VALUE:
        close = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
        remedy = f"did you mean {close[0]}?" if close else f"known: {', '.join(sorted(known))}"
        raise InputError(f"docker-args: unknown flag {name}; {remedy}")
    return name, value if equals else None


def _expand(value: str, environ: Mapping[str, str]) -> str:
    """Expand a leading `~`, `$NAME`, `${NAME}` and `${NAME:-default}` as a shell does.

    Unlike a shell, raise `InputError` for a variable that is unset and has no default.
    """

    def look_up(match: re.Match[str]) -> str:
        name, sign, default = match[1] or match[4], match[2], match[3]
        if not name:
            raise InputError("docker-args: only $NAME, ${NAME} and ${NAME:-default} are expanded")
        if sign and (name not in environ or (sign == ":-" and not environ[name])):
            return _expand(default, environ)
        if name not in environ:
            raise InputError(f"docker-args: ${name} is not set; set it or remove that flag")
        return environ[name]

    return _VARIABLE.sub(look_up, re.sub(r"^~(?=[/:]|$)", "${HOME}", value))


def _read_env_file(path: Path) -> Iterator[DockerFlag]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise InputError(f"docker-args: cannot read --env-file {path}: {error}") from None
    for line in map(str.lstrip, lines):
        if line and not line.startswith("#"):
            yield DockerFlag("--env", line)

"""Turns the action's inputs into a harness command."""

import glob
import hashlib
import json
import os
import re
import time
from collections.abc import Iterator, Mapping

from mm_conformance.container.arguments import REPORTING_COMMANDS, target_settings, value_of
from mm_conformance.container.flags import split_words
from mm_conformance.errors import InputError
from mm_conformance.github.publish import POSTING_CHOICES
from mm_conformance.github.rows import UNNAMED, WorkflowJob
from mm_conformance.settings.config import CONFIG_FILE, DEFAULT_OUT
from mm_conformance.settings.declaration import RECORDING

Inputs = Mapping[str, str]
"""The values of the action's inputs that are not empty, by their names in action.yml."""

_FLAGS = (
    "config",
    "target",
    "model",
    "target-model",
    "engine",
    "device",
    "dtype",
    "engine-python",
    "reference",
    "reference-python",
    "reference-device",
    "reference-gigabytes",
    "lora",
    "cache-dir",
    "known-failures",
    "shard",
)
_REPEATED_FLAGS = ("engine-option", "engine-env", "reference-option", "exclude")
"""The action's inputs whose every line becomes one flag of the same name."""
_CONTAINER_FLAGS = ("image", "base-image", "preset", "pull", "docker-args")


def read_inputs(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the action's inputs that are not empty, by their names in action.yml.

    `command` and `out` get their defaults if they are missing.
    """
    given = {
        name.removeprefix("INPUT_").lower().replace("_", "-"): value.strip()
        for name, value in environ.items()
        if name.startswith("INPUT_") and value.strip()
    }
    return {"command": "run", "out": DEFAULT_OUT, **given}


def harness_arguments(inputs: Inputs) -> list[str]:
    """Return the subcommand and the arguments that the action's inputs ask for.

    Raise `InputError` if the inputs do not suit the command. A command that starts a target needs
    an engine and a device for each, from the inputs or from the config file.
    """
    command = _choice(inputs, "command", REPORTING_COMMANDS)
    runs_target = command in RECORDING
    wanted, unwanted = ("cases", "recordings") if runs_target else ("recordings", "cases")
    if unwanted in inputs:
        raise InputError(f"input {unwanted}: command {command} takes {wanted} instead")
    if "setup" in inputs and not runs_target:
        raise InputError(f"input setup: command {command} starts no engine; leave it out")
    paths = list(_paths(inputs, wanted))
    if not paths and not runs_target:
        raise InputError(f"input recordings: command {command} needs it")
    more = split_words(inputs.get("args", ""), "input args")
    if value_of(more, "--out") is not None:
        raise InputError("input args: give the folder as the input out, not as --out")

    arguments = [command, *paths, f"--out={inputs['out']}"]
    arguments += [f"--{name}={inputs[name]}" for name in _FLAGS if name in inputs]
    arguments += [f"--{name}={line}" for name in _REPEATED_FLAGS for line in _lines(inputs, name)]
    arguments += more
    # The command's defaults would pass on a GPU runner without ever touching the GPU.
    for field in ("engine", "device") if runs_target else ():
        if None in target_settings(arguments, field):
            raise InputError(f"input {field}: give it, here or for each target in {CONFIG_FILE}")
    return arguments


def container_arguments(inputs: Inputs, name: str) -> list[str]:
    """Return the `container` command and its flags, which go before the harness's own arguments.

    `name` is the container's name. The list is empty if no input names an image to run in. Raise
    `InputError` if both `image` and `base-image` are given, or if an input such as `preset` is
    given with neither.
    """
    if "image" in inputs and "base-image" in inputs:
        raise InputError("inputs image and base-image: give one of them")
    if "image" not in inputs and "base-image" not in inputs:
        if idle := [key for key in (*_CONTAINER_FLAGS, "build-args") if key in inputs]:
            raise InputError(f"input {idle[0]}: it needs the input image or base-image")
        return []
    build = _lines(inputs, "build-args")
    if "base-image" in inputs:
        build.insert(0, f"TORCH_INDEX_URL={inputs.get('torch-index-url', '')}")
    flags = [f"--{key}={inputs[key]}" for key in (*_CONTAINER_FLAGS, "setup") if key in inputs]
    return ["container", f"--name={name}", *flags, *(f"--build-arg={pair}" for pair in build)]


def deadline_of(inputs: Inputs) -> float | None:
    """Return the `time.monotonic` at which the input `timeout-minutes` runs out, if it is set."""
    if "timeout-minutes" not in inputs:
        return None
    if not re.fullmatch(r"\d{1,6}(\.\d+)?", text := inputs["timeout-minutes"]) or not float(text):
        raise InputError(f"input timeout-minutes: {text!r} is not a number above 0")
    return time.monotonic() + 60 * float(text)


def what_to_publish(inputs: Inputs) -> str:
    """Return what the action is to post: "all", "comment", "check" or "none".

    The input `publish` decides. Without it, a shard or a `record` job posts nothing, and any other
    job posts all.
    """
    if "publish" in inputs:
        return _choice(inputs, "publish", (*POSTING_CHOICES, "none"))
    # A shard or a bare recording has no verdict. The job that merges or scores it will post.
    sharded = "shard" in inputs or "--shard" in inputs.get("args", "")
    return "none" if sharded or inputs["command"] == "record" else "all"


def job_of(inputs: Inputs, environ: Mapping[str, str]) -> WorkflowJob:
    """Return the name and the origin under which this job's results are posted.

    The origin is a short id that tells apart two jobs with the same name. Unless the input `name`
    is given, the name consists of the workflow, the job, the matrix's values and inputs such as
    `device`. It thus differs between the jobs of a matrix, and stays the same from run to run.
    """
    try:
        matrix = json.loads(inputs.get("matrix", "null")) or {}
    except ValueError:
        matrix = inputs["matrix"]
    job = environ.get("GITHUB_JOB", "")
    traits = [inputs.get(key, "") for key in ("target", "engine", "device", "dtype", "shard")]
    traits += _leaves(matrix)
    traits += [inputs["out"]] if inputs["out"] != DEFAULT_OUT else []
    name = " / ".join(filter(None, (environ.get("GITHUB_WORKFLOW"), job))) or "results"
    if listed := ", ".join(dict.fromkeys(filter(None, traits))):
        name += f" ({listed})"
    origin = hashlib.sha256(json.dumps([job, matrix, inputs["out"]], sort_keys=True).encode())
    prefix = "" if "name" in inputs else UNNAMED
    return WorkflowJob(inputs.get("name", name), prefix + origin.hexdigest()[:8])


def _leaves(value: object) -> list[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [leaf for item in value for leaf in _leaves(item)]
    return [str(value)]


def _choice(inputs: Inputs, name: str, choices: tuple[str, ...]) -> str:
    if inputs[name] not in choices:
        raise InputError(f"input {name}: {inputs[name]!r} is not one of {', '.join(choices)}")
    return inputs[name]


def _lines(inputs: Inputs, name: str) -> list[str]:
    return list(filter(None, map(str.strip, inputs.get(name, "").splitlines())))


def _paths(inputs: Inputs, name: str) -> Iterator[str]:
    for line in _lines(inputs, name):
        for word in [line] if os.path.lexists(line) else split_words(line, f"input {name}"):
            matches = [word]
            if glob.escape(word) != word and not os.path.lexists(word):
                # Path.glob refuses absolute patterns.
                matches = sorted(glob.glob(word, recursive=True))  # noqa: PTH207
            if not matches:
                raise InputError(f"input {name}: nothing matches {word}")
            # A file from a pull request could be named like a flag.
            yield from (f"./{match}" if match.startswith("-") else match for match in matches)

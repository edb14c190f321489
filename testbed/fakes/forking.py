"""Runs the real command in a fork of a process that has already imported it.

Importing takes as long as a whole run of the toy. Everything else is as in a process of its own:
the arguments, the folder, the environment, the output and the exit code. Workers start as ever.
"""

import atexit
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        __name__,
        *(f"mm_conformance.{name}" for name in ("cli.main", "cli.overrides", "run.models")),
        *(f"mm_conformance.{name}" for name in ("reports.terminal", "comparison.verdict")),
    ]
)


def can_fork(env):
    """Whether an interpreter that starts with these variables would be like this one."""
    names = (name for name in {*env, *os.environ} if name.startswith(("PYTHON", "LC_", "LANG")))
    return all(env.get(name) == os.environ.get(name) for name in names)


def run_forked(arguments, folder, env, seconds):
    """Return the exit code, and standard output and standard error together."""
    with tempfile.NamedTemporaryFile() as output:
        process = _CONTEXT.Process(target=_become, args=(arguments, folder, env, output.name))
        process.start()
        try:
            process.join(seconds)
            assert process.exitcode is not None, f"{arguments} did not end in {seconds} s"
        finally:
            process.kill()
        return process.exitcode, Path(output.name).read_text("utf-8", "replace")


def _become(arguments, folder, env, output):
    from mm_conformance.cli.main import main

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    sys.argv = ["mm-conformance", *arguments]
    sys.path.insert(0, str(folder))
    with Path(output).open("ab") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    try:
        main(prog_name="mm-conformance")
    finally:
        atexit._run_exitfuncs()  # multiprocessing would end the process without them.

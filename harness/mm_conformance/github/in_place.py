"""Prepares the action for a run without a container.

By default, the target then runs in the runner's Python, and the reference in the action's own.
"""

import shutil
import sys
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from mm_conformance.checkout.setup import SCRIPT, SETUP_VARIABLE, pack
from mm_conformance.container.arguments import (
    engine_python,
    reference_python,
    target_settings,
    value_of,
)
from mm_conformance.container.mounts import absolute, caches
from mm_conformance.errors import ConformanceError
from mm_conformance.github.inputs import Inputs
from mm_conformance.github.runner import say, stream
from mm_conformance.settings.declaration import SCORING
from mm_conformance.worker.capacity import IMAGE_THREADS_VARIABLE

_ENGINE, _REFERENCE = "MM_CONFORMANCE_ENGINE_PYTHON", "MM_CONFORMANCE_REFERENCE_PYTHON"


def prepare(
    arguments: Sequence[str], inputs: Inputs, environ: Mapping[str, str], deadline: float | None
) -> dict[str, str]:
    """Prepare the runner to run the harness command `arguments` without a container.

    For `run` and `score`, install the reference's packages into this Python, unless a flag or a
    variable names another interpreter for it. Run the commands of the `setup` input, if there are
    any. Return the environment variables with which to start the harness. All of that is stopped at
    `deadline`, a value of `time.monotonic`.
    """
    # A runner that is a container inherits its image's variables, which may set OMP_NUM_THREADS=1.
    # That value is marked as the image's, so that the harness does not keep to one core for it.
    variables = {IMAGE_THREADS_VARIABLE: "1", **environ}
    if not environ.get(_ENGINE) and None in target_settings(arguments, "python"):
        variables[_ENGINE] = shutil.which("python3") or "python"
    has_reference = environ.get(_REFERENCE) or value_of(arguments, "--reference-python")
    if arguments[0] in SCORING and not has_reference:
        script = Path(environ["GITHUB_ACTION_PATH"], "scripts", "install-reference")
        command = ["sh", str(script), sys.prefix, inputs.get("torch-index-url", "")]
        code, problem = stream(command, environ, deadline)
        if code:
            remedy = problem.rstrip(".") or "check the input torch-index-url"
            raise ConformanceError(
                f"could not install the CPU reference; {remedy}, "
                "or give an interpreter that has it as reference-python"
            )
    if "setup" in inputs:
        variables[SETUP_VARIABLE] = str(_set_up(arguments, inputs, variables, deadline))
    return variables


def _set_up(
    arguments: Sequence[str], inputs: Inputs, environ: Mapping[str, str], deadline: float | None
) -> Path:
    """Run the commands of the `setup` input on a copy of the checkout.

    Return the folder that holds the copy and `prepared.json`. It lies in the job's temporary
    folder, which the runner empties afterwards. Raise `ConformanceError` if the commands fail.
    """
    temporary = tempfile.mkdtemp(prefix="mm-conformance.", dir=environ.get("RUNNER_TEMP"))
    folder = Path(temporary, "setup").resolve()
    python = engine_python(arguments)
    spared = [absolute(inputs["out"]), folder.parent, *caches(arguments, environ, "none").values()]
    spared += [absolute(value) for name, value in environ.items() if "CACHE" in name and value]
    # A virtual environment inside the checkout is not code under review, and cannot be moved.
    program = shutil.which(python or environ.get(_ENGINE, "python3"))
    homes = [*Path.cwd().iterdir(), *([absolute(program).parent.parent] if program else [])]
    environments = [each for each in homes if (each / "pyvenv.cfg").exists() and each != Path.cwd()]
    references = [sys.executable, environ.get(_REFERENCE), reference_python(arguments)]
    order = {
        "python": python,
        "references": list(filter(None, references)),
        "workspace": str(Path.cwd()),
        "spared": list(map(str, [*spared, *environments])),
        "owner": None,
    }
    with tempfile.TemporaryFile() as file:
        pack(file, folder, inputs["setup"], order, {*spared} - {Path.cwd()}, environments)
        with tarfile.open(fileobj=file) as archive:
            # Nothing is filtered: the archive was made above, and a checkout may hold any link.
            archive.extraction_filter = lambda member, _: member
            archive.extractall(folder.parent)
    say("Running setup")
    code, problem = stream([sys.executable, "-I", str(folder / SCRIPT)], environ, deadline)
    if code:
        raise ConformanceError(problem or f"setup ended with exit code {code}")
    return folder

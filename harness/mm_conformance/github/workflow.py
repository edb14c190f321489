"""Writes the GitHub workflow with which `init` starts a project off."""

import json
import textwrap
from string import Template

from mm_conformance.container.presets import preset_for

ORG_HINT = "`org` must become the owner of the GitHub repository that holds mm-conformance."

_VLLM_IMAGES = {
    "cpu": "vllm/vllm-openai-cpu",
    "cuda": "vllm/vllm-openai",
    "rocm": "vllm/vllm-openai-rocm",
}
_WORKFLOW = Template("""\
name: conformance
on:
  pull_request:
  merge_group:
  push:
    branches: [main]
permissions: {}
concurrency:
  group: $${{ github.workflow }}-$${{ github.ref }}
  cancel-in-progress: true
jobs:
  conformance:
$runner
    timeout-minutes: 60
    permissions:
      contents: read
      statuses: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0  # a build may take its version from the tags
          persist-credentials: false
      # $org_hint
      # The engine, the model and the cases are in mm-conformance.json.
      - uses: org/mm-conformance@v1
        with:
          device: $device
$engine
          artifact: mm-conformance
      - if: $${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: mm-conformance
          path: mm-conformance-out
          overwrite: true
""")
_SELF_HOSTED = """\
    # A fork's code must not run on your own machine unreviewed.
    if: github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository
    runs-on: [self-hosted, linux]  # add the label of the runners that have the device"""  # noqa: E501
_OWN_ENVIRONMENT = (
    'python3 -m venv "$RUNNER_TEMP/engine"',
    'source "$RUNNER_TEMP/engine/bin/activate"',
    "pip install torch torchvision transformers num2words",
)
# vLLM's images have no git, from which many builds take their version.
_WITH_GIT = "command -v git || { apt-get update && apt-get install --yes git; }"
_PRECOMPILED_VLLM = (
    "# This takes the kernels that vLLM has built for main, since compiling them takes hours.",
    "git diff --quiet origin/main... -- csrc cmake CMakeLists.txt ||",
    '  { echo "This change touches kernels. Build an image of it, and test that."; exit 1; }',
    "VLLM_USE_PRECOMPILED=1 pip install -e .",
)
_NO_IMAGE = (
    "# The engine is in the runner's python3. Or name an image that has it:",
    "# base-image: your/engine-image",
)


def starter_workflow(
    device: str, engine: str = "", *, is_package: bool = True, is_vllm: bool = False
) -> str:
    """Return the text of a GitHub workflow file that runs the action on `device`.

    `engine` only chooses a base image, which vLLM alone gets. The workflow takes the engine and its
    other settings from the config file. `is_package` says that the repository is known to be a
    Python package, which `setup` can install without checking. `is_vllm` says that the package is
    vLLM itself.
    """
    preset = preset_for(device)
    image = _VLLM_IMAGES.get(preset or "") if engine == "vllm" else None
    is_hosted = preset == "cpu"
    setup = list(_OWN_ENVIRONMENT) if is_hosted and not image else []
    setup += [_WITH_GIT] if image else []
    if is_vllm:
        setup += _PRECOMPILED_VLLM
    elif is_package:
        setup.append("pip install -e .")
    else:
        setup.append("if [ -f pyproject.toml ] || [ -f setup.py ]; then pip install -e .; fi")
    lines = [] if is_hosted else list(_NO_IMAGE)
    if image:
        lines = [f"base-image: {image}:{'nightly' if is_vllm else 'latest'}", "pull: always"]
    lines += ["# Installs the code under review.", "setup: |", *(f"  {line}" for line in setup)]
    return _WORKFLOW.substitute(
        runner="    runs-on: ubuntu-latest" if is_hosted else _SELF_HOSTED,
        org_hint=ORG_HINT,
        device=json.dumps(device),
        engine=textwrap.indent("\n".join(lines), " " * 10),
    )

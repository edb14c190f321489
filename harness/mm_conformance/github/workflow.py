"""A first workflow for a device."""

import json

from mm_conformance.container.presets import preset_for

_VLLM_IMAGES = {"cuda": "vllm/vllm-openai", "rocm": "vllm/vllm-openai-rocm"}

_WORKFLOW = """\
name: conformance
on:
  pull_request:
  merge_group:
  push:
    branches: [main]
permissions: {{}}
concurrency:
  group: ${{{{ github.workflow }}}}-${{{{ github.ref }}}}
  cancel-in-progress: true
jobs:
  conformance:
{runner}
    timeout-minutes: 60
    permissions:
      contents: read
      checks: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      # The engine, the model and the cases are in mm-conformance.json.
      - uses: org/mm-conformance@v1
        with:
          device: {device}
          # The target is the engine in the runner's python3: install it in a step above,
          # or name an image that has it.
          # base-image: {image}
"""
_SELF_HOSTED = """\
    # A fork's code must not run on your own machine unreviewed.
    if: github.event.pull_request.head.repo.fork != true
    runs-on: [self-hosted, linux]  # add the label of the runners that have the device"""


def starter_workflow(device: str) -> str:
    """The text of a workflow file that expects a config file beside the cases."""
    preset = preset_for(device)
    return _WORKFLOW.format(
        runner="    runs-on: ubuntu-latest" if preset == "cpu" else _SELF_HOSTED,
        device=json.dumps(device),
        image=_VLLM_IMAGES.get(preset or "", "your/engine-image"),
    )

# Runs a pull request's code, a fork's too, with a read-only token. fork-publish.yml posts.
# For a pure-Python plugin of vLLM. vllm-itself.yml has the setup for a checkout of vLLM.
name: conformance of forks
on:
  pull_request:
  merge_group:
permissions: {}
concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true
jobs:
  conformance:
    # WARNING: this runs a stranger's code on the runner, and a fork can edit this file.
    # Require approval for all outside contributors, and use runners that are wiped after a job.
    runs-on: [self-hosted, cuda]
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0  # a build may take its version from the tags
          persist-credentials: false
      - uses: org/mm-conformance@v1
        with:
          base-image: vllm/vllm-openai:latest
          pull: always
          setup: |  # installs your plugin
            command -v git || { apt-get update && apt-get install --yes git; }
            pip install -e .
          engine: vllm
          device: cuda
          publish: none
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: mm-conformance-cuda
          path: mm-conformance-out
          overwrite: true

# For a checkout of vLLM itself, and changes to its Python code. after-build.yml tests kernels too.
name: conformance of vLLM
on:
  pull_request:
  merge_group:
  push:
    branches: [main]
permissions: {}
concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true
jobs:
  conformance:
    # A fork's code must not run on your own machine unreviewed: see fork-run.yml.
    if: github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository
    runs-on: [self-hosted, cuda]
    permissions:
      contents: read
      statuses: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0  # a build may take its version from the tags
          persist-credentials: false
      - uses: org/mm-conformance@v1
        with:
          base-image: vllm/vllm-openai:nightly
          pull: always
          setup: |
            command -v git || { apt-get update && apt-get install --yes git; }
            # This takes the kernels that vLLM has built for main, since compiling them takes hours.
            git diff --quiet origin/main... -- csrc cmake CMakeLists.txt ||
              { echo "This change touches kernels. Build an image of it, and test that."; exit 1; }
            VLLM_USE_PRECOMPILED=1 pip install -e .
          engine: vllm
          device: cuda
          artifact: mm-conformance
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: mm-conformance
          path: mm-conformance-out
          overwrite: true

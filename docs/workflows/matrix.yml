# A row for each device in one comment, which says what changed against the base branch.
# For a pure-Python plugin of vLLM. vllm-itself.yml has the setup for a checkout of vLLM.
name: conformance by device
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
    strategy:
      fail-fast: false
      matrix:
        include:
          - {device: cuda, image: "vllm/vllm-openai:latest"}
          - {device: rocm, image: "vllm/vllm-openai-rocm:latest"}
    runs-on: [self-hosted, "${{ matrix.device }}"]
    permissions:
      contents: read
      checks: write  # keeps jobs that finish together from losing a row of the comment
      pull-requests: write
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0  # a build may take its version from the tags
          persist-credentials: false
      - name: Get the base branch's results
        if: github.event_name == 'pull_request'
        uses: actions/cache/restore@v5
        with:
          path: baseline
          key: baseline-${{ matrix.device }}-${{ github.event.pull_request.base.sha }}
          restore-keys: baseline-${{ matrix.device }}-
      - uses: org/mm-conformance@v1
        with:
          name: ${{ matrix.device }}
          base-image: ${{ matrix.image }}
          pull: always
          setup: |  # installs your plugin
            command -v git || { apt-get update && apt-get install --yes git; }
            pip install -e .
          engine: vllm
          device: ${{ matrix.device }}
          cases: "@standard"
          artifact: mm-conformance-${{ matrix.device }}
          baseline: ${{ github.event_name == 'pull_request' && 'baseline' || '' }}
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: mm-conformance-${{ matrix.device }}
          path: mm-conformance-out
          overwrite: true
      - if: ${{ !cancelled() && github.event_name == 'push' }}
        run: install -D mm-conformance-out/results.json baseline/results.json
      - name: Keep these results for later pull requests
        if: ${{ !cancelled() && github.event_name == 'push' }}
        uses: actions/cache/save@v5
        with:
          path: baseline
          key: baseline-${{ matrix.device }}-${{ github.sha }}

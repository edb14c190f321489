# A row for each device in one comment, which says what changed against the base branch.
name: conformance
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
    if: github.event.pull_request.head.repo.fork != true
    strategy:
      fail-fast: false
      matrix:
        include:
          - {device: cuda, image: "vllm/vllm-openai:latest"}
          - {device: rocm, image: "vllm/vllm-openai-rocm:latest"}
    runs-on: [self-hosted, "${{ matrix.device }}"]
    permissions:
      contents: read
      checks: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Get the base branch's results
        if: github.event_name == 'pull_request'
        uses: actions/cache/restore@v4
        with:
          path: baseline
          key: baseline-${{ matrix.device }}-${{ github.event.pull_request.base.sha }}
          restore-keys: baseline-${{ matrix.device }}-
      - uses: org/mm-conformance@v1
        with:
          name: ${{ matrix.device }}
          base-image: ${{ matrix.image }}
          engine: vllm
          device: ${{ matrix.device }}
          cases: "@standard"
          baseline: ${{ github.event_name == 'pull_request' && 'baseline' || '' }}
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: mm-conformance-${{ matrix.device }}
          path: mm-conformance-out
      - if: ${{ !cancelled() && github.event_name == 'push' }}
        run: install -D mm-conformance-out/results.json baseline/results.json
      - name: Keep these results for later pull requests
        if: ${{ !cancelled() && github.event_name == 'push' }}
        uses: actions/cache/save@v4
        with:
          path: baseline
          key: baseline-${{ matrix.device }}-${{ github.sha }}

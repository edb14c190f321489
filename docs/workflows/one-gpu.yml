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
    runs-on: [self-hosted, cuda]
    permissions:
      contents: read
      checks: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: org/mm-conformance@v1
        with:
          base-image: vllm/vllm-openai:latest  # or the image that an earlier step built
          engine: vllm
          device: cuda

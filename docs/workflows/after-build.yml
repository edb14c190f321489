# Tests the image that your workflow `build` has pushed. It takes effect on the default branch.
name: conformance of the image
# Safe because a fork's run is left out.
on:  # zizmor: ignore[dangerous-triggers]
  workflow_run:
    workflows: [build]
    types: [completed]
permissions: {}
jobs:
  conformance:
    if: github.event.workflow_run.conclusion == 'success' && github.event.workflow_run.head_repository.full_name == github.repository
    runs-on: [self-hosted, cuda]
    permissions:
      contents: read
      statuses: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v5
        with:
          ref: ${{ github.event.workflow_run.head_sha }}  # by default, the default branch
          persist-credentials: false
      - uses: org/mm-conformance@v1
        with:
          base-image: ghcr.io/your/engine:${{ github.event.workflow_run.head_sha }}
          engine: vllm
          device: cuda

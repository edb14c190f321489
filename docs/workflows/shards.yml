# Four runners share the cases. One more job gives the verdict and the comment.
# For a pure-Python plugin of vLLM. vllm-itself.yml has the setup for a checkout of vLLM.
name: conformance in shards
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
  shard:
    # A fork's code must not run on your own machine unreviewed: see fork-run.yml.
    if: github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    runs-on: [self-hosted, cuda]
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0  # a build may take its version from the tags
          persist-credentials: false
      - uses: org/mm-conformance@v1
        # The verdict is the merge's, which also notices a shard that is missing.
        continue-on-error: true
        with:
          base-image: vllm/vllm-openai:latest
          pull: always
          setup: |  # installs your plugin
            command -v git || { apt-get update && apt-get install --yes git; }
            pip install -e .
          engine: vllm
          device: cuda
          cases: "@standard"
          shard: ${{ matrix.shard }}/${{ strategy.job-total }}
      - uses: actions/upload-artifact@v7
        with:
          name: shard-${{ matrix.shard }}
          path: mm-conformance-out
          overwrite: true

  merge:
    needs: shard
    if: ${{ !cancelled() && needs.shard.result != 'skipped' }}
    runs-on: ubuntu-latest
    permissions:
      contents: read
      statuses: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v8
        with:
          pattern: shard-*
          path: shards
      - uses: org/mm-conformance@v1
        with:
          command: merge
          recordings: shards/**/recording.jsonl

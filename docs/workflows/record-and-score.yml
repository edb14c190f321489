# The accelerator only records. A hosted CPU runner computes the reference, and caches it.
# For a pure-Python plugin of vLLM. vllm-itself.yml has the setup for a checkout of vLLM.
name: conformance, scored apart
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
  record:
    # A fork's code must not run on your own machine unreviewed: see fork-run.yml.
    if: github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository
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
          command: record
          base-image: vllm/vllm-openai:latest
          pull: always
          setup: |  # installs your plugin
            command -v git || { apt-get update && apt-get install --yes git; }
            pip install -e .
          engine: vllm
          device: cuda
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: recording
          path: mm-conformance-out
          overwrite: true

  score:
    needs: record
    if: ${{ !cancelled() && needs.record.result != 'skipped' }}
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
          name: recording
          path: recorded
      # A cache entry never changes, so each run saves a new one and starts from the last.
      - uses: actions/cache/restore@v5
        with:
          path: ~/.cache/mm-conformance
          key: mm-conformance-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: mm-conformance-
      - uses: org/mm-conformance@v1
        with:
          command: score
          recordings: recorded/recording.jsonl
      - if: ${{ !cancelled() }}
        uses: actions/cache/save@v5
        with:
          path: ~/.cache/mm-conformance
          key: mm-conformance-${{ github.run_id }}-${{ github.run_attempt }}

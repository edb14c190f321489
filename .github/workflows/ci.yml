name: ci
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
  tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Make room for torch, vLLM and the image
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      # The container tests need root.
      - run: sudo --preserve-env env "PATH=$PATH" bash .ci/run

  # The action on GitHub itself, with the default base image and PyTorch's CPU wheels.
  action:
    strategy:
      fail-fast: false
      matrix:
        mode: [in-place, image]
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: read
      checks: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - if: matrix.mode == 'image'
        run: docker build --tag mm-conformance .
      - if: matrix.mode == 'in-place'
        run: scripts/install-reference "$RUNNER_TEMP/engine" https://download.pytorch.org/whl/cpu
      # actionlint does not know the `$/` form that zizmor prefers.
      - uses: ./  # zizmor: ignore[self-repository]
        with:
          engine: transformers
          device: cpu
          image: ${{ matrix.mode == 'image' && 'mm-conformance' || '' }}
          engine-python: ${{ matrix.mode == 'in-place' && format('{0}/engine/bin/python', runner.temp) || '' }}

# The tests that are too long for every merge. With CI set, a missing component fails them.
name: slow tests
on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:
permissions: {}
concurrency: slow-tests
jobs:
  slow:
    strategy:
      fail-fast: false
      # Apart, since the stacks do not fit on one runner's disk together.
      matrix:
        part: [spyre, qefficient, servers, engines, containers, rest]
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Make room for the stacks
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      # Containers and network namespaces need root.
      - run: sudo --preserve-env env "PATH=$PATH" bash .ci/slow "$PART"
        env:
          PART: ${{ matrix.part }}

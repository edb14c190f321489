# A vLLM hardware plugin, with vllm-ascend as the example. The image has the driver's libraries,
# vLLM, and a release of the plugin, which `setup` replaces with the pull request's.
name: conformance of the plugin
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
    runs-on: [self-hosted, ascend]
    timeout-minutes: 90
    permissions:
      contents: read
      statuses: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0  # a build may take its version from the tags
          persist-credentials: false
          submodules: recursive
      - uses: org/mm-conformance@v1
        with:
          name: ascend  # require the status `mm-conformance / ascend`
          base-image: quay.io/ascend/vllm-ascend:main  # the tag with the vLLM that you support
          pull: always
          docker-args: --device /dev/davinci0  # one card, and not all
          setup: |
            source /usr/local/Ascend/ascend-toolkit/set_env.sh  # what it exports reaches the engine
            source /usr/local/Ascend/nnal/atb/set_env.sh
            pip uninstall --yes vllm-ascend
            pip install --no-build-isolation -e .
          engine: vllm
          device: npu
          engine-option: max_model_len=4096
          cases: "@standard"
          args: --lacks video --lacks audio  # the default model takes neither on vLLM
          artifact: mm-conformance
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: mm-conformance
          path: mm-conformance-out
          overwrite: true

name: mm-conformance
description: Check that an inference engine still computes a vision, video or audio language model.
branding:
  icon: check-circle
  color: blue

inputs:
  engine:
    description: The engine under test, such as vllm or transformers. Give it here or in the config file.
  device:
    description: The device, such as cuda or cpu. Give it here or in the config file.
  cases:
    description: "Case files, folders, patterns or bundled suites, one on each line. Default: the smoke suite."
  model:
    description: The model, as a Hugging Face id or a folder.
  target-model:
    description: A converted or quantised copy of the model, for the target.
  dtype:
    description: "The number format in which the target computes. Default: bfloat16."
  engine-option:
    description: Options for the engine, with one KEY=VALUE on each line.
  engine-env:
    description: Environment variables for the engine, with one KEY=VALUE on each line.
  exclude:
    description: Patterns of the ids of cases to leave out, one on each line.
  engine-python:
    description: "The interpreter that has the engine. Default: python3 of the runner or base image."
  reference:
    description: "The reference engine. Default: transformers."
  reference-python:
    description: "The interpreter that has the reference. Default: a pinned one is installed."
  reference-option:
    description: Options for the reference, with one KEY=VALUE on each line.
  reference-device:
    description: "The reference's device. Default: cpu. Any other device needs a build of torch for it, from torch-index-url or reference-python."
  reference-gigabytes:
    description: "The most memory for the reference, which streams weights that do not fit. Default: what is free."
  lora:
    description: A LoRA adapter for both sides, as an id or a folder.
  timeout-minutes:
    description: Stop the run after this long, and post what was judged. A step's own timeout-minutes would prevent the posting.
  config:
    description: "The config file. Default: mm-conformance.json, if there is one."
  target:
    description: Which of the config file's targets to run.
  known-failures:
    description: A file of known failures.
  shard:
    description: Run only one of several equal parts of the cases, such as 2/4.
  cache-dir:
    description: "The reference cache. Default: ~/.cache/mm-conformance."
  out:
    description: The folder for the reports.
    default: mm-conformance-out
  args:
    description: More flags for the command, quoted as for a shell.
  command:
    description: The command to run, which is run, stress, record, score, judge or merge.
    default: run
  recordings:
    description: The recordings to score, judge or merge, as files or patterns, one on each line.
  image:
    description: A ready mm-conformance image to run.
  base-image:
    description: An image that has the engine, in which to run. Without this and without image, the action runs directly on the runner.
  setup:
    description: Commands that install the code under review, such as `pip install -e .`. They run in the target's environment, on a copy of the checkout.
  docker-args:
    description: More `docker run` flags.
  preset:
    description: "Which devices the container gets. Default: as the device says."
  pull:
    description: "When to pull the image: always, missing or never. Default: auto, which also refreshes an image that it has pulled."
  build-args:
    description: Arguments for the Dockerfile, with one KEY=VALUE on each line.
  torch-index-url:
    description: "The package index for the reference's torch. If it is empty, torch comes from the same index as other packages."
    default: https://download.pytorch.org/whl/cpu
  baseline:
    description: The base branch's results.json, so that the comment can say what has changed.
  name:
    description: "The name of the job's row in the comment, and of its check. Default: a name made of the workflow, the job and the matrix."
  matrix:
    description: The job's matrix values, as JSON, which tell its row from the others. Leave it as it is.
    default: ${{ toJSON(matrix) }}
  artifact:
    description: The name under which a later step uploads the reports. The comment then links to it.
  publish:
    description: "What to post, which is all, comment, check or none. Default: all, but none for a shard and for the command record."
  github-token:
    description: The token that posts the results. The code under test never gets it.
    default: ${{ github.token }}

outputs:
  verdict:
    description: The verdict, which is pass, fail or error.
    value: ${{ steps.run.outputs.verdict || 'error' }}
  exit-code:
    description: The command's exit code, 0 to 3.
    value: ${{ steps.run.outputs.exit-code || '3' }}
  results:
    description: The path of results.json.
    value: ${{ steps.run.outputs.results }}
  junit:
    description: The path of junit.xml.
    value: ${{ steps.run.outputs.junit }}
  summary:
    description: The path of summary.md.
    value: ${{ steps.run.outputs.summary }}
  report:
    description: The path of report.html.
    value: ${{ steps.run.outputs.report }}
  recording:
    description: The path of recording.jsonl.
    value: ${{ steps.run.outputs.recording }}

runs:
  using: composite
  steps:
    - name: Install mm-conformance
      id: install
      shell: bash
      run: exec sh "$GITHUB_ACTION_PATH/scripts/install-action"

    # exec, because bash would not pass a cancellation on.
    - name: Run
      id: run
      shell: bash
      run: exec "$MM_CONFORMANCE_PYTHON" -I -m mm_conformance action-step run
      env:
        MM_CONFORMANCE_PYTHON: ${{ steps.install.outputs.python }}
        INPUT_ENGINE: ${{ inputs.engine }}
        INPUT_DEVICE: ${{ inputs.device }}
        INPUT_CASES: ${{ inputs.cases }}
        INPUT_MODEL: ${{ inputs.model }}
        INPUT_TARGET_MODEL: ${{ inputs.target-model }}
        INPUT_DTYPE: ${{ inputs.dtype }}
        INPUT_ENGINE_OPTION: ${{ inputs.engine-option }}
        INPUT_ENGINE_ENV: ${{ inputs.engine-env }}
        INPUT_EXCLUDE: ${{ inputs.exclude }}
        INPUT_ENGINE_PYTHON: ${{ inputs.engine-python }}
        INPUT_REFERENCE: ${{ inputs.reference }}
        INPUT_REFERENCE_PYTHON: ${{ inputs.reference-python }}
        INPUT_REFERENCE_OPTION: ${{ inputs.reference-option }}
        INPUT_REFERENCE_DEVICE: ${{ inputs.reference-device }}
        INPUT_REFERENCE_GIGABYTES: ${{ inputs.reference-gigabytes }}
        INPUT_LORA: ${{ inputs.lora }}
        INPUT_TIMEOUT_MINUTES: ${{ inputs.timeout-minutes }}
        INPUT_CONFIG: ${{ inputs.config }}
        INPUT_TARGET: ${{ inputs.target }}
        INPUT_KNOWN_FAILURES: ${{ inputs.known-failures }}
        INPUT_SHARD: ${{ inputs.shard }}
        INPUT_CACHE_DIR: ${{ inputs.cache-dir }}
        INPUT_OUT: ${{ inputs.out }}
        INPUT_ARGS: ${{ inputs.args }}
        INPUT_COMMAND: ${{ inputs.command }}
        INPUT_RECORDINGS: ${{ inputs.recordings }}
        INPUT_IMAGE: ${{ inputs.image }}
        INPUT_BASE_IMAGE: ${{ inputs.base-image }}
        INPUT_SETUP: ${{ inputs.setup }}
        INPUT_DOCKER_ARGS: ${{ inputs.docker-args }}
        INPUT_PRESET: ${{ inputs.preset }}
        INPUT_PULL: ${{ inputs.pull }}
        INPUT_BUILD_ARGS: ${{ inputs.build-args }}
        INPUT_TORCH_INDEX_URL: ${{ inputs.torch-index-url }}
        INPUT_BASELINE: ${{ inputs.baseline }}
        INPUT_NAME: ${{ inputs.name }}
        INPUT_MATRIX: ${{ inputs.matrix }}
        INPUT_ARTIFACT: ${{ inputs.artifact }}
        INPUT_PUBLISH: ${{ inputs.publish }}

    - name: Clean up and publish
      if: always() && steps.install.outputs.python != ''
      continue-on-error: true
      shell: bash
      run: exec "$MM_CONFORMANCE_PYTHON" -I -m mm_conformance action-step publish
      env:
        MM_CONFORMANCE_PYTHON: ${{ steps.install.outputs.python }}
        GITHUB_TOKEN: ${{ inputs.github-token }}
        INPUT_OUT: ${{ inputs.out }}
        INPUT_BASELINE: ${{ inputs.baseline }}
        INPUT_ARTIFACT: ${{ inputs.artifact }}
        INPUT_VERDICT: ${{ steps.run.outputs.verdict }}
        INPUT_NAME: ${{ steps.run.outputs.name }}
        INPUT_ORIGIN: ${{ steps.run.outputs.origin }}
        INPUT_PUBLISH: ${{ steps.run.outputs.publish }}
        INPUT_CONTAINER: ${{ steps.run.outputs.container }}

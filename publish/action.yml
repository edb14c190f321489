name: mm-conformance publish
description: Post, from a workflow_run job, the results that a fork's pull request uploaded.

inputs:
  results:
    description: The folder into which the run's artifacts were downloaded.
    required: true
  baseline:
    description: The base branch's artifacts, laid out alike, to say what changed.
  github-token:
    description: The token that posts the results.
    default: ${{ github.token }}

runs:
  using: composite
  steps:
    - name: Install mm-conformance
      id: install
      shell: bash
      run: exec sh "$GITHUB_ACTION_PATH/../scripts/install-action"

    - name: Publish
      shell: bash
      run: exec "$MM_CONFORMANCE_PYTHON" -I -m mm_conformance action-step publish-artifacts
      env:
        MM_CONFORMANCE_PYTHON: ${{ steps.install.outputs.python }}
        GITHUB_TOKEN: ${{ inputs.github-token }}
        INPUT_RESULTS: ${{ inputs.results }}
        INPUT_BASELINE: ${{ inputs.baseline }}

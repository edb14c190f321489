# Posts what fork-run.yml uploaded. It takes effect once it is on the default branch.
name: publish conformance
# Safe because it never checks out or runs anything from the pull request.
on:  # zizmor: ignore[dangerous-triggers]
  workflow_run:
    workflows: [conformance of forks]
    types: [completed]
permissions: {}
jobs:
  publish:
    runs-on: ubuntu-latest
    permissions:
      actions: read
      statuses: write
      pull-requests: write
    steps:
      - uses: actions/download-artifact@v8
        # A run that uploaded nothing is posted as an error.
        continue-on-error: true
        with:
          pattern: mm-conformance-*
          path: ${{ runner.temp }}/artifacts
          run-id: ${{ github.event.workflow_run.id }}
          github-token: ${{ github.token }}
      - uses: org/mm-conformance/publish@v1
        with:
          results: ${{ runner.temp }}/artifacts

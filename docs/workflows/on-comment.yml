# Runs when someone of the project comments "/test gpu". It takes effect on the default branch.
# For a pure-Python plugin of vLLM. vllm-itself.yml has the setup for a checkout of vLLM.
name: conformance on request
# Safe because a fork's code and a stranger's comment are left out.
on:  # zizmor: ignore[dangerous-triggers]
  issue_comment:
    types: [created]
permissions: {}
jobs:
  commit:
    if: >-
      github.event.issue.pull_request && startsWith(github.event.comment.body, '/test gpu') &&
      contains(fromJSON('["OWNER", "MEMBER", "COLLABORATOR"]'), github.event.comment.author_association)
    runs-on: ubuntu-latest
    permissions:
      pull-requests: read
    outputs:
      sha: ${{ steps.pull.outputs.sha }}
    steps:
      # None for a fork, whose code must not meet a token that can write: see fork-run.yml.
      - id: pull
        shell: bash
        run: |
          curl -fsS --oauth2-bearer "$TOKEN" "$GITHUB_API_URL/repos/$GITHUB_REPOSITORY/pulls/$NUMBER" |
            jq -r '.head | select(.repo.full_name == env.GITHUB_REPOSITORY) | "sha=" + .sha' >>"$GITHUB_OUTPUT"
        env:
          TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.issue.number }}

  conformance:
    needs: commit
    if: needs.commit.outputs.sha != ''
    # Here, since in the workflow any other comment would cancel it.
    concurrency:
      group: ${{ github.workflow }}-${{ github.event.issue.number }}
      cancel-in-progress: true
    runs-on: [self-hosted, cuda]
    permissions:
      contents: read
      statuses: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v5
        with:
          ref: ${{ needs.commit.outputs.sha }}  # by default, this event checks out the default branch
          fetch-depth: 0
          persist-credentials: false
      - uses: org/mm-conformance@v1
        with:
          base-image: vllm/vllm-openai:latest
          pull: always
          setup: |  # installs your plugin
            command -v git || { apt-get update && apt-get install --yes git; }
            pip install -e .
          engine: vllm
          device: cuda

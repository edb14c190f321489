# Pushing a tag such as v1.2.3 publishes the image, and then moves v1: the action's, then the image's.
name: release
on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]
permissions: {}
concurrency: release
jobs:
  image:
    strategy:
      matrix:
        include:
          - {architecture: amd64, runner: ubuntu-24.04}
          - {architecture: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    environment: release
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - name: Check that the tag is the package's version, and the newest of its major version
        run: |
          grep -Fx "VERSION = \"${GITHUB_REF_NAME#v}\"" harness/mm_conformance/version.py
          newest=$(git tag --list "${GITHUB_REF_NAME%%.*}.*" --sort=-version:refname | head -n 1)
          test "$newest" = "$GITHUB_REF_NAME"
      - name: Build the image and run the smoke suite in it
        run: |
          docker build --tag mm-conformance \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" .
          docker run --rm mm-conformance
      - name: Publish this architecture's image
        env:
          GH_TOKEN: ${{ github.token }}
          ARCHITECTURE: ${{ matrix.architecture }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          docker tag mm-conformance "ghcr.io/${GITHUB_REPOSITORY,,}:$GITHUB_REF_NAME-$ARCHITECTURE"
          docker push "ghcr.io/${GITHUB_REPOSITORY,,}:$GITHUB_REF_NAME-$ARCHITECTURE"

  release:
    needs: image
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    environment: release
    permissions:
      contents: write
      packages: write
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - name: Publish one tag for both architectures
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          image=ghcr.io/${GITHUB_REPOSITORY,,}:$GITHUB_REF_NAME
          docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
      # GitHub refuses the job's own token if workflow files differ. The image's v1 then stays too.
      - name: Move the major version's tags
        env:
          GH_TOKEN: ${{ secrets.RELEASE_TOKEN || github.token }}
        run: |
          gh auth setup-git
          git push --force origin "HEAD:refs/tags/${GITHUB_REF_NAME%%.*}"
          image=ghcr.io/${GITHUB_REPOSITORY,,}
          docker buildx imagetools create --tag "$image:${GITHUB_REF_NAME%%.*}" "$image:$GITHUB_REF_NAME"

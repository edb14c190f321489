# Bare, this image tests transformers on the CPU. With BASE_IMAGE it is a layer on an engine's
# image, whose Python is the target. See docs/container.md.
# The launcher builds the bare image through the Docker API, so this file uses no BuildKit syntax.
ARG PYTHON_IMAGE=docker.io/library/python:3.12-slim
ARG BASE_IMAGE
FROM ${BASE_IMAGE:-$PYTHON_IMAGE}
USER root

# Empty: torch comes from the same index as the other packages.
ARG TORCH_INDEX_URL=https://download.pytorch.org/whl/cpu
# A package mirror: for uv where the base has it, else for pip.
ARG UV_DEFAULT_INDEX
ARG PIP_INDEX_URL
ARG PIP_NO_CACHE_DIR=1
ARG UV_NO_CACHE=1
COPY scripts/install-into scripts/install-reference /opt/mm-conformance/scripts/
RUN sh /opt/mm-conformance/scripts/install-reference /opt/mm-conformance/env "$TORCH_INDEX_URL"

COPY . /opt/mm-conformance/source/
RUN sh /opt/mm-conformance/source/scripts/install-harness /opt/mm-conformance /opt/mm-conformance/source \
    && mkdir -p /home/mm-conformance /checkout \
    && chmod 1777 /home/mm-conformance /checkout

ARG BASE_IMAGE
ARG BASE_PYTHON=python3
# Any user id can write to HOME. torch asks for a user name, which such an id does not have.
ENV HOME=/home/mm-conformance \
    USER=mm-conformance \
    MM_CONFORMANCE_ENGINE_PYTHON=${BASE_IMAGE:+$BASE_PYTHON} \
    MM_CONFORMANCE_IMAGES_THREADS=$OMP_NUM_THREADS \
    MM_CONFORMANCE_REFERENCE_PYTHON=/opt/mm-conformance/python
WORKDIR /checkout
ENTRYPOINT ["/opt/mm-conformance/mm-conformance"]
CMD ["run"]

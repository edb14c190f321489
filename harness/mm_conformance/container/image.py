"""Gets the image: pulls a ready one, or builds this project's Dockerfile."""

import contextlib
import hashlib
import json
import shlex
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlsplit

from docker import DockerClient
from docker.errors import APIError, DockerException, ImageNotFound
from docker.utils import parse_repository_tag

from mm_conformance.container.daemon import explain
from mm_conformance.container.log_copy import Log
from mm_conformance.errors import ConformanceError, InputError
from mm_conformance.settings.config import default_cache_dir

# These values must match the Dockerfile.
PYTHON_IMAGE = "docker.io/library/python:3.12-slim"
HARNESS, HOME = "/opt/mm-conformance", "/home/mm-conformance"
ENTRYPOINT, REFERENCE_PYTHON = f"{HARNESS}/mm-conformance", f"{HARNESS}/python"

_PULLED = "pulled"
"""The cache's subfolder that has the id of each image as it was last pulled."""


@dataclass(frozen=True)
class BuildRecipe:
    """What `docker build` needs for the Dockerfile in mm-conformance's checkout at `source`."""

    source: Path
    arguments: Mapping[str, str]
    network: str | None

    @property
    def tag(self) -> str:
        """The image's tag, which is derived from the build arguments.

        Each base image thus has its own tag, so that its layers survive `docker image prune`.
        """
        digest = hashlib.sha256(json.dumps(dict(self.arguments), sort_keys=True).encode())
        return f"localhost/mm-conformance:{digest.hexdigest()[:12]}"

    @property
    def shell_command(self) -> str:
        words = ["docker", "build", "--tag", self.tag]
        for name, value in self.arguments.items():
            words += ["--build-arg", f"{name}={value}"]
        words += ["--network", self.network] if self.network else []
        return shlex.join([*words, str(self.source)])


def find_source(named: Path | None) -> Path:
    """Return the checkout of mm-conformance that holds the Dockerfile.

    This is `named`, or if `named` is None, the folder from which the package was installed. Raise
    `InputError` if that folder is unknown or has no Dockerfile.
    """
    origin = metadata.distribution("mm-conformance").read_text("direct_url.json") or "{}"
    address = urlsplit(json.loads(origin).get("url", ""))
    source = named or (Path(unquote(address.path)) if address.scheme == "file" else None)
    if source is None or not (source / "Dockerfile").is_file():
        raise InputError(
            "building needs a checkout of mm-conformance: name one with --source, "
            "or a ready image with --image"
        )
    return source


def pull(client: DockerClient, image: str, policy: str, log: Log) -> None:
    """Make sure that the host has `image`, by a `policy` of auto, always, missing or never.

    With `auto`, an image is also pulled again if the host's copy came from an earlier call, since
    its tag may have moved. Any other copy stays, because it may have been built from the code under
    review. Raise `ConformanceError` if the host ends up without the image that the policy asks for.
    """
    record = Path(default_cache_dir(), _PULLED, hashlib.sha256(image.encode()).hexdigest())
    present = None if policy == "always" else _id_on_host(client, image)
    if policy == "never" and not present:
        raise ConformanceError(
            f"{image} is not on this host and pull is 'never'; load or pull it first"
        )
    if present and (policy != "auto" or "@" in image):
        return
    if present and not (record.is_file() and record.read_bytes() == present.encode()):
        log(f"Using this host's {image}. For the registry's newest, set pull to 'always'.")
        return
    try:
        pulled = _pull(client, image, log)
    except ConformanceError as error:
        if not present:
            raise
        log(f"Using this host's {image}: {error}")
        return
    with contextlib.suppress(OSError):
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_bytes(pulled.encode())


def _id_on_host(client: DockerClient, image: str) -> str | None:
    try:
        return str(client.images.get(image).id)
    except ImageNotFound:
        return None
    except APIError as error:
        raise InputError(f"{image!r} is not an image name: {explain(error)}") from None


def _pull(client: DockerClient, image: str, log: Log) -> str:
    """Pull the image, and return its id."""
    log(f"Pulling {image}")
    repository, tag = parse_repository_tag(image)
    try:
        for event in client.api.pull(repository, tag or "latest", stream=True, decode=True):
            if "error" in event:
                raise DockerException(event["error"])
            if event.get("status") == "Pull complete":
                log(f"Pulled layer {event.get('id')}")
        return str(client.images.get(image).id)
    except DockerException as error:
        raise ConformanceError(
            f"could not pull {image}; check its name and `docker login`: {explain(error)}"
        ) from None


def build(client: DockerClient, recipe: BuildRecipe, log: Log) -> str:
    """Build the image and return its id, or raise `ConformanceError` if the build fails.

    The id is returned since another job on this host may move the tag. As a side effect, the
    `client` object forgets the user's registry logins.
    """
    image = recipe.tag
    _forget_credentials(client)
    try:
        for event in client.api.build(
            path=str(recipe.source),
            tag=recipe.tag,
            buildargs=dict(recipe.arguments),
            network_mode=recipe.network,
            rm=True,
            forcerm=True,
            decode=True,
        ):
            if "error" in event:
                raise DockerException(event["error"])
            image = event.get("aux", {}).get("ID", image)
            for line in event.get("stream", "").splitlines():
                log(line)
    except DockerException as error:
        raise ConformanceError(
            f"could not build the image; the log above shows the step: {explain(error)}"
        ) from None
    return image


def _forget_credentials(client: DockerClient) -> None:
    """Make the client forget the user's registry logins before a build.

    The base image has been pulled already, and a build would stop at any credential helper that
    fails.
    """
    with tempfile.NamedTemporaryFile("w") as config:
        # If this config had no entry at all, the client would read the user's config again.
        json.dump({"auths": {"localhost": {}}}, config)
        config.flush()
        client.api.reload_config(config.name)

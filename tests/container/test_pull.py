"""When an image is pulled again, with a stand-in for the daemon and its registry."""

from types import SimpleNamespace

import pytest
from docker.errors import DockerException, ImageNotFound

from mm_conformance.container.image import pull


class Daemon:
    def __init__(self, on_host=None):
        self.on_host, self.in_registry = on_host, "first"
        self.images = self.api = self

    def get(self, _):
        if self.on_host is None:
            raise ImageNotFound("no such image")
        return SimpleNamespace(id=self.on_host)

    def pull(self, *_, **__):
        if self.in_registry is None:
            raise DockerException("the registry is away")
        self.on_host = self.in_registry
        return []


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MM_CONFORMANCE_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize(
    ("policy", "in_registry", "used"),
    [("auto", "second", "second"), ("auto", None, "first"), ("missing", "second", "first")],
)
def test_a_tag_that_has_moved_is_followed_if_the_registry_answers(policy, in_registry, used):
    pull(daemon := Daemon(), "engine:latest", policy, print)
    daemon.in_registry = in_registry
    pull(daemon, "engine:latest", policy, print)
    assert daemon.on_host == used


@pytest.mark.parametrize("was_pulled", [True, False])
def test_an_image_that_was_built_here_is_not_replaced_by_default(was_pulled):
    daemon = Daemon()
    if was_pulled:
        pull(daemon, "engine:latest", "auto", print)
    daemon.on_host = "built from the pull request"
    pull(daemon, "engine:latest", "auto", print)
    assert daemon.on_host == "built from the pull request"
    pull(daemon, "engine:latest", "always", print)
    assert daemon.on_host == "first"

"""A case from a stranger reads nothing outside the allowed folders, and switches nothing on."""

import os

import pytest

from mm_conformance.errors import InputError


@pytest.fixture
def outside(folder, tmp_path):
    """A picture beside the cases' folder, whose name starts as that folder's does."""
    return folder.write((folder.path / "a.png").read_bytes(), tmp_path / "cases-private" / "x.png")


def ask(asset):
    return {"prompt": "x", "asset": str(asset)}


@pytest.mark.parametrize(
    "path", ["../cases-private/x.png", "..\\cases-private\\x.png", "../no.png"]
)
def test_a_path_cannot_leave(folder, outside, path):
    assert "outside the allowed folders" in folder.refusal(ask(path))


def test_an_absolute_path_cannot_leave(folder, outside):
    assert "outside the allowed folders" in folder.refusal(ask(outside))


@pytest.mark.parametrize("path", ["link.png", "door/x.png", "loop/../link.png", "loop"])
def test_a_link_cannot_leave(folder, outside, path):
    (folder.path / "link.png").symlink_to(outside)
    (folder.path / "door").symlink_to(outside.parent)
    (folder.path / "loop").symlink_to("loop")
    message = folder.refusal(ask(path))
    assert "outside the allowed folders" in message or ("loop" in path and "no such" in message)


def test_the_user_can_allow_a_folder(folder, outside):
    case = folder.read(ask(outside), allow_paths=(str(outside.parent),))
    assert outside.samefile(case.requests[0].assets[0].path)


def test_the_checkout_that_holds_the_cases_is_allowed(folder, outside, tmp_path):
    (tmp_path / ".git").mkdir()
    assert folder.read(ask(outside)).modalities == {"image"}


def test_the_working_directory_is_allowed_only_if_it_holds_the_cases(folder, outside, monkeypatch):
    monkeypatch.chdir(outside.parent)
    assert "outside the allowed folders" in folder.refusal(ask(outside))
    monkeypatch.chdir(folder.path.parent)
    assert folder.read(ask(outside)).modalities == {"image"}


@pytest.mark.parametrize(("link", "target"), [("x.json", "secret.json"), ("door", ".")])
def test_cases_are_not_read_through_a_link_that_leaves(folder, outside, link, target):
    folder.write({"the_secret": 1}, outside.parent / "secret.json")
    (folder.path / link).symlink_to(outside.parent / target)
    with pytest.raises(InputError, match="a link that leads outside") as caught:
        folder.load()
    assert "secret" not in str(caught.value)


def test_a_case_that_is_a_loop_of_links_is_refused(folder):
    (folder.path / "x.json").symlink_to("x.json")
    with pytest.raises(InputError, match="Mend the link"):
        folder.load()


def test_a_pipe_is_not_opened(folder):
    os.mkfifo(folder.path / "pipe.png")
    assert "no such file" in folder.refusal(ask("pipe.png"))


@pytest.mark.parametrize("field", ["trust_remote_code", "env", "model", "allow_paths", "python"])
def test_a_case_has_no_say_in_how_it_is_run(folder, field):
    assert f"{field}: unknown field" in folder.refusal({"prompt": "x", field: True})


@pytest.mark.parametrize(
    "options",
    [
        {"trust_remote_code": True},
        {"chat_template": "{{ 7 * 7 }}"},
        {"images_kwargs": {"size": 1}},
        {"code_revision": "main"},
        {"size": {"path": "/etc"}},
    ],
)
def test_processor_options_carry_no_code_and_no_text(folder, options):
    assert ": processor_options" in folder.refusal({"prompt": "x", "processor_options": options})

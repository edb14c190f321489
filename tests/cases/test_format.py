"""What each field of a case means."""

import hashlib

import pytest

from mm_conformance.cases.queries import build_query
from mm_conformance.errors import InputError
from mm_conformance.protocol.query import Message
from tests.cases.folder import CaseFolder

ASK = {"prompt": "What?", "asset": "a.png"}


def queries(case, engine="vllm"):
    return [build_query(case, request, engine) for request in case.requests]


def test_media_comes_before_the_prompt(folder):
    (query,) = queries(folder.read({"prompt": "What?", "asset": ["a.png", "clip.gif"]}))
    assert query.messages == (Message("user", (0, 1, "What?")),)
    assert [media.modality for media in query.media] == ["image", "video"]
    assert (query.max_tokens, query.ignore_eos, query.template) == (32, False, None)


def test_messages_keep_media_where_it_stands(folder):
    turns = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": ["This", {"asset": "b.png"}, "or this?", {"asset": "a.png"}]},
    ]
    (request,) = folder.read({"messages": turns}).requests
    assert [turn.parts for turn in request.messages] == [("Be brief.",), ("This", 0, "or this?", 1)]
    assert [asset.name for asset in request.assets] == ["b.png", "a.png"]


def test_each_factor_is_a_request_and_limits_cycle(folder):
    case = folder.read(ASK | {"resize_factor": [0.25, 0.5, 0.5], "max_tokens": [4, 9]})
    assert case.is_batch
    seen = [(query.media[0].data.shape[1], query.max_tokens) for query in queries(case)]
    assert seen == [(16, 4), (32, 9), (32, 4)]


def test_requests_inherit_what_they_leave_out(folder):
    own = [{}, {"asset": "b.png"}, {"prompt": "Why?", "max_tokens": 7}, {"asset": []}]
    case = folder.read(ASK | {"max_tokens": [1, 2], "sequential": True, "requests": own})
    assert not case.is_batch
    assert [
        ([a.name for a in r.assets], r.messages[0].parts[-1], r.max_tokens) for r in case.requests
    ] == [
        (["a.png"], "What?", 1),
        (["b.png"], "What?", 2),
        (["a.png"], "Why?", 7),
        ([], "What?", 2),
    ]


def test_each_engine_gets_its_template(folder):
    case = folder.read(ASK | {"prompt_template": {"vllm": "<a>{prompt}", "default": "{media}"}})
    assert [queries(case, e)[0].template for e in ("vllm", "other")] == ["<a>{prompt}", "{media}"]


def test_each_engine_gets_its_placeholder(folder):
    case = folder.read(ASK | {"placeholder": {"vllm": "<a>"}})
    assert [queries(case, e)[0].placeholder for e in ("vllm", "other")] == ["<a>", None]
    assert case.digest() != folder.read(ASK).digest()


def test_audio_needs_no_prompt(folder):
    assert folder.read({"asset": "tone.wav"}).modalities == {"audio"}


def test_only_a_file_that_is_sent_travels_encoded(folder):
    case = folder.read(ASK | {"asset": ["a.png", {"path": "b.png", "send": "file"}]})
    files = [media.file for media in queries(case)[0].media]
    assert files == [None, (folder.path / "b.png").read_bytes()]


def test_settings_reach_the_query(folder):
    clip = {"path": "clip.gif", "num_frames": 2}
    options = {"size": {"longest_edge": 512}, "max_pixels": 1003520}
    (query,) = queries(folder.read(ASK | {"asset": clip, "processor_options": options, "tiles": 2}))
    assert (query.media[0].frame_indices, query.processor_options, query.tiles) == (
        (0, 9),
        options,
        2,
    )


def test_content_decides_and_not_the_extension(folder):
    (folder.path / "tone.wav").rename(folder.path / "tone.jpg")
    assert folder.read({"asset": "tone.jpg"}).modalities == {"audio"}


def test_a_pin_is_checked(folder):
    sha256 = hashlib.sha256((folder.path / "a.png").read_bytes()).hexdigest()
    case = folder.read(ASK | {"asset": {"path": "a.png", "sha256": sha256.upper()}})
    assert case.requests[0].assets[0].sha256 == sha256
    assert f"not {sha256}" in folder.refusal(ASK | {"asset": {"path": "b.png", "sha256": sha256}})


def test_the_digest_follows_content_and_not_place(folder, tmp_path):
    digest = folder.read(ASK).digest()
    elsewhere = CaseFolder.create(tmp_path / "elsewhere")
    assert elsewhere.read(ASK | {"tags": ["new"], "description": "Words."}).digest() == digest
    (elsewhere.path / "b.png").replace(elsewhere.path / "a.png")
    assert elsewhere.read(ASK).digest() != digest


def test_an_asset_that_changes_during_a_run_is_noticed(folder):
    case = folder.read(ASK)
    (folder.path / "b.png").replace(folder.path / "a.png")
    with pytest.raises(InputError, match="has changed"):
        queries(case)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_token": 4}, "max_token: unknown field. Did you mean 'max_tokens'?"),
        ({"Prompt": "x"}, "Did you mean 'prompt'?"),
        (
            {"requests": [{}, {"aset": "x"}]},
            "requests[1].aset: unknown field. Did you mean 'asset'?",
        ),
        ({"asset": {"path": "a.png", "frames": 2}}, "Did you mean 'num_frames'?"),
        ({"asset": "missing.png"}, "asset: missing.png: there is no such file"),
        ({"requests": [{}, {"asset": "c.png"}]}, "requests[1].asset: c.png: there is no such"),
        ({"asset": "."}, "there is no such file"),
        ({"asset": {}}, "exactly one of `path` and `url`"),
        ({"asset": {"path": "a.png", "num_frames": 2}}, "this image has no frames"),
        ({"asset": {"path": "clip.gif", "num_frames": 11}}, "the clip has only 10"),
        ({"asset": {"path": "clip.gif", "send": "file"}}, "video cannot be sent as file"),
        ({"asset": {"path": "tone.wav", "send": "embeddings"}}, "audio cannot be sent as"),
        ({"asset": {"path": "a.png", "send": "file"}, "resize_factor": 0.5}, "is sent unchanged"),
        ({"resize_factor": 0.01}, "resize_factor: 0.01 leaves no pixels of 64x48"),
        ({"resize_factor": [1, 0]}, "resize_factor[1]: "),
        ({"resize_factor": "0,5"}, "resize_factor: '0,5' is not of type"),
        ({"max_tokens": 1.5}, "max_tokens: 1.5 is not of type"),
        ({"max_tokens": True}, "max_tokens: True is not of type"),
        ({"max_tokens": []}, "max_tokens: [] should be non-empty"),
        ({"format": 2}, "upgrade it"),
        ({"messages": [{"role": "user", "content": "x"}]}, "cannot be given with `prompt`"),
    ],
)
def test_a_mistake_names_its_place(folder, fields, message):
    assert message in folder.refusal(ASK | fields)


def test_an_image_needs_a_prompt(folder):
    assert "prompt: it is missing" in folder.refusal({"asset": "a.png"})


def test_all_broken_cases_are_reported_at_once(folder):
    for number in range(23):
        folder.write({"promt": "x"}, f"{number:02}.json")
    with pytest.raises(InputError) as caught:
        folder.load()
    *lines, last = str(caught.value).splitlines()
    assert (len(lines), last) == (20, "...and 3 more files.")

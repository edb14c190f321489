"""Prompts of an exact number of tokens."""

import re

import pytest

from mm_conformance import InputError
from mm_conformance.cases.filling import SAMPLE
from mm_conformance.cases.fitting import search
from mm_conformance.protocol.reference import Sizes
from mm_conformance.recording.entries import Answered
from mm_conformance.recording.file import Recording
from testbed.fakes.project import Project
from testbed.fakes.toy import MEDIA

TOKENIZERS = {
    "words": str.split,
    "bytes": list,
    "pieces": re.compile(r" ?[A-Za-z]{1,4}|\d|[^\w\s]+|\s+").findall,
}


def fitted(request, tokenize, template=10, **limits):
    """Return the length of the request that the search finds, or its reason for finding none."""

    def length(request):
        return template + len(tokenize("".join(request.messages[-1].parts)))

    trying = search(request, Sizes(len(tokenize(SAMPLE)), (), **limits))
    try:
        tried = next(trying)
        while True:
            tried = trying.send(length(tried))
    except StopIteration as end:
        return end.value if isinstance(end.value, str) else length(end.value)


@pytest.mark.parametrize("tokenize", TOKENIZERS.values(), ids=TOKENIZERS)
def test_every_length_is_reached_with_any_tokenizer(folder, tokenize):
    lengths = [*range(10 + len(tokenize("Why?")), 200), 4096]
    case = folder.read({"prompt": "Why?", "prompt_tokens": lengths})
    assert [fitted(request, tokenize) for request in case.requests] == lengths


@pytest.mark.parametrize("tokenize", TOKENIZERS.values(), ids=TOKENIZERS)
def test_a_raw_prompt_grows_from_no_tokens_at_all(folder, tokenize):
    lengths = list(range(1, 130))
    case = folder.read({"prompt": "", "prompt_template": "{prompt}", "prompt_tokens": lengths})
    assert [fitted(request, tokenize, template=0) for request in case.requests] == lengths


@pytest.mark.parametrize(
    ("fields", "limits", "expected"),
    [
        ({"prompt_tokens": 5}, {}, "it asks for 5 tokens, and has at least 11 on this model"),
        ({"prompt_tokens": 5, "modulo": 16}, {}, 21),
        ({"prompt_tokens": "64"}, {}, 64),
        ({"prompt_tokens": "window-8"}, {"windows": (512,)}, 504),
        (
            {"prompt_tokens": "window-8"},
            {},
            "the model has no attention window that a test can cross",
        ),
        ({"prompt_tokens": 500}, {"context": 512}, "it does not fit the model's 512 tokens"),
    ],
)
def test_a_length_follows_the_model(folder, fields, limits, expected):
    (request,) = folder.read({"prompt": "Why?", **fields}).requests
    assert fitted(request, str.split, **limits) == expected


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": "a", "prompt_tokens": 9, "media_ends_at": 5}, "Remove one of them"),
        ({"prompt": "a", "media_ends_at": 5}, "has no media"),
        ({"prompt": "a", "modulo": 5}, "`modulo` needs it"),
        ({"prompt": "a", "prompt_tokens": 0}, "prompt_tokens: 0 is less than"),
        ({"messages": [{"role": "user", "content": [{"filler": "rest"}]}]}, '"rest" needs it'),
    ],
)
def test_a_contradiction_is_refused(folder, fields, message):
    with pytest.raises(InputError, match=message):
        folder.read(fields)


def test_a_plugin_gets_the_exact_prompt_and_the_media_at_its_place(tmp_path):
    project = Project(tmp_path, [])
    picture = project.picture("a")
    project.case("whole", prompt="Why?", asset=picture, prompt_tokens=[31, 32])
    project.case("media", prompt="Why?", asset=picture, media_ends_at=32)
    assert project.command("record", "--out=recorded").code == 0
    outcome = project.command("score", "recorded")
    assert outcome.statuses == {"whole": "pass", "media": "pass"}, outcome.output
    whole, media = (
        next(e for e in Recording.open(outcome.out).entries_of(name) if isinstance(e, Answered))
        for name in ("whole", "media")
    )
    assert [len(answer.prompt_ids) for answer in whole.answers] == [31, 32]
    assert [token == MEDIA for token in media.answers[0].prompt_ids[31:33]] == [True, False]

"""Prompts of an exact number of tokens."""

import itertools
import re

import pytest

from mm_conformance import InputError
from mm_conformance.cases.filling import SAMPLE
from mm_conformance.cases.fitting import search
from mm_conformance.protocol.reference import Sizes
from mm_conformance.recording.entries import Answered
from mm_conformance.recording.file import Recording
from mm_conformance.run.exact_lengths import Ruler, with_exact_lengths
from testbed.fakes.project import TOY, Project
from testbed.fakes.toy import MEDIA

TOKENIZERS = {
    "words": str.split,
    "bytes": list,
    "pieces": re.compile(r" ?[A-Za-z]{1,4}|\d|[^\w\s]+|\s+").findall,
}


def fitted(request, tokenize, template=10, **limits):
    """Return the length of the request that the search finds, or its reason for finding none."""
    found = searched(request, tokenize, template, **limits)
    return found if isinstance(found, str) else template + len(tokens_of(found, tokenize))


def tokens_of(request, tokenize):
    return tokenize("".join(request.messages[-1].parts))


def searched(request, tokenize, template, **limits):
    trying = search(request, Sizes(len(tokenize(SAMPLE)), (), **limits))
    try:
        tried = next(trying)
        while True:
            tried = trying.send(template + len(tokens_of(tried, tokenize)))
    except StopIteration as end:
        return end.value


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


def test_no_word_follows_itself(folder):
    """In bfloat16, SmolLM2's logprobs after "and and and and" are 60 times as noisy as usual."""
    lengths = list(range(1, 40))
    case = folder.read({"prompt": "", "prompt_template": "{prompt}", "prompt_tokens": lengths})
    for request in case.requests:
        words = tokens_of(searched(request, str.split, template=0), str.split)
        assert all(one != other for one, other in itertools.pairwise(words)), words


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


def with_another_toy(project, old, new):
    (path := project.folder / "mine.py").write_text(TOY.read_text().replace(old, new))
    assert new in path.read_text()
    targets = [{"name": "toy", "engine": f"{path}:Target"}]
    project.configure(reference=f"{path}:Reference", targets=targets)


def test_the_length_is_that_of_the_targets_own_template(tmp_path):
    project = Project(tmp_path, [])
    start = "        ids = [START]\n"
    with_another_toy(project, start, start + "        ids += [9] * len(query.template or '')\n")
    templates = {"transformers": "{prompt}", "default": "Q: {prompt} A:"}
    project.case("own", prompt="Why?", prompt_tokens=64, prompt_template=templates)
    outcome = project.run("--accept=no-media")
    entries = Recording.open(outcome.out).entries_of("own")
    (answer,) = next(entry for entry in entries if isinstance(entry, Answered)).answers
    assert (outcome.code, len(answer.prompt_ids)) == (0, 64), outcome.output


def test_a_length_that_cannot_be_had_is_skipped(tmp_path):
    project = Project(tmp_path, ["apple"])
    with_another_toy(project, "*ends, (MEDIA,),", "*ends, (),")
    project.case("media", prompt="Why?", asset=project.picture("a"), media_ends_at=32)
    project.case("no-room", prompt="Why?", prompt_tokens=4090, max_tokens=12)
    outcome = project.run()
    assert outcome.statuses == {"apple": "pass", "media": "skip", "no-room": "skip"}, outcome.output


def test_targets_with_different_prompts_cannot_share_a_length(folder):
    templates = {"vllm": "Q: {prompt}"}
    case = folder.read({"prompt": "Why?", "prompt_tokens": 64, "prompt_template": templates})
    (case,) = with_exact_lengths([case], ["vllm", "transformers"], Sizes(1, ()), None)
    assert "different prompts" in case.unfit


def test_a_prompt_is_never_sent_unfilled_because_its_answer_might_not_fit(tmp_path):
    project = Project(tmp_path, ["apple"])
    project.model(can_end=True, context=512)
    project.case("no-room", prompt="Why?", prompt_tokens=128, max_tokens=512)
    outcome = project.run()
    assert outcome.statuses == {"apple": "pass", "no-room": "skip"}, outcome.output


def with_a_reference_that_raises(project, error, condition):
    start = "        misbehave(self.options, prompt_of(job.query))\n"
    with_another_toy(project, start, f"{start}        if {condition}: raise {error}('no')\n")


def test_a_prompt_that_was_not_measured_is_no_pass_and_is_measured_in_the_next_run(tmp_path):
    project = Project(tmp_path, ["apple"])
    with_a_reference_that_raises(project, "ValueError", "os.getenv('BUSY') and not job.tokens[1:]")
    project.case("exact", prompt="Why?", prompt_tokens=128)
    project.env["BUSY"] = "1"
    outcome = project.run()
    assert (outcome.code, outcome.statuses) == (3, {"apple": "pass", "exact": "error"})
    assert "exact length" in outcome.cases["exact"]["reason"]
    del project.env["BUSY"]
    assert project.run().statuses == {"apple": "pass", "exact": "pass"}


def test_a_plugin_is_asked_about_no_start_token_and_no_media_that_it_lacks(tmp_path):
    project = Project(tmp_path, [])
    project.model(modalities=["text"])
    with_a_reference_that_raises(project, "KeyError", "job.query.media or job.tokens == (START,)")
    project.case("text", prompt="Why?", prompt_tokens=64)
    project.case("picture", prompt="Why?", asset=project.picture("a"), prompt_tokens=64)
    outcome = project.run()
    assert outcome.statuses == {"text": "pass", "picture": "skip"}, outcome.output


def test_the_text_after_the_media_must_fit_the_context_too(folder):
    class CountsWords(Ruler):
        def _measured(self, asked, engine, with_answer=False):
            ends = (len(request.messages[0].parts[0].split()) + 1 for _, request in asked)
            return [(end + 20, end) for end in ends]

    def unfit(end):
        content = [{"filler": "rest"}, {"asset": "a.png"}, "Why?"]
        fields = {"messages": [{"role": "user", "content": content}], "max_tokens": 4}
        case = folder.read(fields | {"media_ends_at": end})
        sizes = Sizes(len(SAMPLE.split()), (), context=256)
        return with_exact_lengths([case], ["vllm"], sizes, CountsWords(None, None, None))[0].unfit

    assert not unfit(232)
    assert "no room" in unfit(233)

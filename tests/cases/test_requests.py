"""Chat requests in a JSONL file, folders of media, and several prompts by several assets."""

import base64
import gc
import json
import tracemalloc

import pytest

from mm_conformance.cases.suite import load_selection
from mm_conformance.errors import InputError
from mm_conformance.settings.config import Config
from mm_conformance.settings.policy import KnownFailure, Policy


def asking(*content, **more):
    return {"messages": [{"role": "user", "content": list(content)}], **more}


def text(words):
    return {"type": "text", "text": words}


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


def jsonl(lines):
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)


def select(folder, content=None, name="asked.jsonl", checks=False, **settings):
    source = folder.path if content is None else folder.write(content, name)
    config = Config((str(source),), cache_dir=str(folder.path.parent / "cache"), **settings)
    return load_selection(config, checks_every_line=checks)


def ids(selection):
    return [case.id for case in selection.cases]


def test_each_way_to_give_media_is_the_same_request(folder):
    encoded = base64.b64encode((folder.path / "a.png").read_bytes()).decode()
    wrapped = "\n".join(encoded[n : n + 76] for n in range(0, len(encoded), 76))
    urls = ["a.png", (folder.path / "a.png").as_uri(), f"data:image/png;base64,{encoded}"]
    urls.append(f"data:image/png;base64,{wrapped}")
    lines = [asking(image(url), text("What?"), max_completion_tokens=5) for url in urls]
    lines.append(
        {"custom_id": "x", "method": "POST", "url": "/v1/chat/completions", "body": lines[0]}
    )
    cases = select(folder, jsonl(lines)).cases
    plain = folder.read({"prompt": "What?", "asset": "a.png", "max_tokens": 5})
    assert [case.requests[0].content() for case in cases] == [plain.requests[0].content()] * 5
    assert (cases[-1].id, cases[-1].line) == ("asked/x", 5)


def test_audio_video_tools_and_their_turns_are_kept(folder):
    tone = base64.b64encode((folder.path / "tone.wav").read_bytes()).decode()
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    line = asking(
        {"type": "input_audio", "input_audio": {"data": tone, "format": "wav"}},
        {"type": "video_url", "video_url": {"url": "clip.gif"}},
        tools=[{"function": {"parameters": {}, "name": "f"}, "type": "function"}],
        chat_template_kwargs={"enable_thinking": False},
    )
    line["messages"] += [
        {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None},
        {"role": "tool", "tool_call_id": "1", "content": "7"},
    ]
    ((request,),) = (case.requests for case in select(folder, jsonl([line])).cases)
    assert [asset.modality for asset in request.assets] == ["audio", "video"]
    assert [m.details for m in request.messages] == [
        {},
        {"tool_calls": [call]},
        {"tool_call_id": "1"},
    ]
    assert (
        json.dumps(request.tools)
        == '[{"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}]'
    )
    assert request.chat_template_kwargs == {"enable_thinking": False}


LINES = [asking(text(f"Grüße\u2028{n}")) for n in range(40)]


@pytest.mark.parametrize(
    "saved",
    [
        lambda clean: clean.encode("utf-8-sig"),
        lambda clean: clean.encode("utf-16"),
        lambda clean: clean.replace("\n", "\r\n").encode(),
        lambda clean: ("\n" + clean.replace("\n", "\n \n")).encode(),
        lambda clean: clean.rstrip("\n").replace("\n", "\n\ufeff").encode(),
        lambda clean: (clean * 2).encode(),
    ],
)
def test_as_people_save_it(folder, saved):
    clean, other = (select(folder, each).cases for each in (jsonl(LINES), saved(jsonl(LINES))))
    assert len(clean) == len(LINES)
    assert [(c.id, c.digest()) for c in other] == [(c.id, c.digest()) for c in clean]


def test_ids_and_a_sample_outlast_edits_to_other_lines(folder):
    first = select(folder, jsonl(LINES), sample=5)
    again = select(folder, jsonl([asking("New"), *LINES[::-1]]), sample=5)
    assert len(first.cases) == 5 and len({*ids(first)} & {*ids(again)}) >= 4
    assert first.samples == (f"A sample of 5 was drawn from 40 in {folder.path}/asked.jsonl.",)


def test_a_pattern_may_name_a_line_that_the_sample_lacks(folder):
    other = min(
        {*ids(select(folder, jsonl(LINES)))} - {*ids(select(folder, jsonl(LINES), sample=2))}
    )
    assert ids(select(folder, jsonl(LINES), sample=2, only=(other,))) == [other]
    assert select(folder, jsonl(LINES), sample=2, exclude=(other,)).excluded == (other,)
    policy = Policy(known_failures=(KnownFailure(other, "known"),))
    assert other in select(folder, jsonl(LINES), sample=2, policy=policy).found


def test_a_sample_is_drawn_among_those_with_the_tag(folder):
    lines = [*LINES, asking(image("a.png"))]
    assert [c.line for c in select(folder, jsonl(lines), sample=1, tags=("image",)).cases] == [41]


def test_texts_in_a_row_are_one_so_that_every_side_gets_the_same(folder):
    (case,) = select(folder, jsonl([asking(text("A"), text("B"), image("a.png"), "C")])).cases
    assert case.requests[0].messages[0].parts == ("A\nB", 0, "C")


def test_sampling_settings_get_one_note(folder):
    lines = [
        asking("A", temperature=0.7),
        asking("B", top_p=0.9, stop=["\n"], stream=True),
    ]
    (note,) = select(folder, jsonl(lines)).notes
    assert note.endswith("stop, stream, temperature, top_p. --as-sent tests the sampling fields.")


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ('{"messages": [}', "column 15"),
        ("[]", "not a JSON object"),
        ('{"prompt": "Hi"}', "messages: it is missing"),
        ('{"messages": [], "messages": []}', "given twice"),
        ('{"messages": [{"role": "usr", "content": "Hi"}]}', "Did you mean 'user'"),
        ('{"messages": [{"role": "user", "content": "\\ud800"}]}', "not Unicode"),
        (asking("Hi", max_completion_tokens=0), "max_completion_tokens: 0 is too few"),
        (asking({"type": "file"}), "messages[0].content[0].type"),
        (asking(image("b.jpg")), "no such file"),
        (asking(image("/etc/hostname")), "outside the allowed folders"),
        (asking(image("data:image/png;base64,??")), "not valid base 64"),
        (asking("Hi", chat_template_kwargs={"chat_template": "x"}), "is not allowed"),
        (asking("Hi", tools=[{}]), "tools[0]"),
        (asking("Other", custom_id="a"), "line 1 has 'a' too"),
        ({"url": "/v1/embeddings", "body": {}}, "is not /v1/chat/completions"),
    ],
)
def test_an_error_names_its_line(folder, line, said):
    broken = line if isinstance(line, str) else json.dumps(line)
    with pytest.raises(InputError) as caught:
        select(folder, jsonl([asking("Hi", custom_id="a")]) + "\n" + broken)
    assert str(caught.value).startswith(f"{folder.path}/asked.jsonl: line 3: ")
    assert said in str(caught.value)


def test_checking_every_line_holds_no_more_memory_for_more_lines(folder):
    def peak(count):
        content = jsonl(asking(f"Line {n}") for n in range(count)).encode()
        tracemalloc.start()
        try:
            assert select(folder, content, checks=True, sample=10).unsampled == count - 10
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # A full garbage collection empties Python's lists of spare objects, and their refill would be
    # counted as growth. So the collector is paused, and a first, unjudged pass fills those lists.
    gc.collect()
    gc.disable()
    try:
        peak(1500)
        assert peak(1500) < peak(150) + 60_000
    finally:
        gc.enable()


def test_a_folder_of_media_runs_with_prompts(folder):
    folder.write("", "notes.txt")
    selection = select(folder, prompts=("One?", "Two?"))
    assert ids(selection) == ["a.png", "b.png", "clip.gif", "tone.wav"]
    assert [r.messages[0].parts for r in selection.cases[0].requests] == [(0, "One?"), (0, "Two?")]
    assert "notes.txt" in selection.notes[0]
    with pytest.raises(InputError, match="a folder of media, pass --prompt"):
        select(folder)


def test_several_prompts_by_several_assets(folder):
    case = folder.read({"prompt": ["A", "B"], "each_asset": ["a.png", ["a.png", "b.png"]]})
    asked = [(r.messages[0].parts[-1], len(r.assets)) for r in case.requests]
    assert asked == [("A", 1), ("B", 1), ("A", 2), ("B", 2)]
    assert "Remove one" in folder.refusal(
        {"prompt": "A", "asset": "a.png", "each_asset": ["b.png"]}
    )


def test_the_order_of_a_tools_parameters_counts(folder):
    tools = [[{"function": {"name": "f", "parameters": dict.fromkeys(o, 1)}}] for o in ("ab", "ba")]
    assert len({folder.read({"prompt": "A", "tools": each}).digest() for each in tools}) == 2

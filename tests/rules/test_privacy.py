"""Nothing private leaves the run."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

from testbed.fakes.project import TARGET

PRIVATE = "Mrs Okonkwo has a rash"
QUOTES_ITS_REQUEST = """
def answer(self, query, fault):
    prompt = prompt_of(query)
    print("asked", prompt.encode())
    if "raises" in self.setup.options:
        raise {"crash": KeyError, "refusal": Refusal}[self.setup.options["raises"]](prompt)
    return super().answer(query, fault)
"""


def asking(*content, **more):
    return {"messages": [{"role": "user", "content": list(content)}], "max_tokens": 12, **more}


def public(project, outcome):
    """Gather the terminal, the summary, JUnit, and the comment with the check."""
    files = ((outcome.out / name).read_text() for name in ("summary.md", "junit.xml"))
    posted = project.command("publish", outcome.out, "--dry-run").output
    return [outcome.output, *files, posted]


@pytest.mark.parametrize(
    "options",
    [{"fault": "drift"}, {"fault": "wrong-prompt"}, {"raises": "crash"}, {"raises": "refusal"}],
    ids=str,
)
def test_a_request_from_a_jsonl_file_is_named_and_not_quoted(project, options):
    file = project.lines("traffic.jsonl", asking(PRIVATE, custom_id="visit-7"))
    flags = project.port(QUOTES_ITS_REQUEST), "--verbose", "--diagnosis-seconds=20"
    outcome = project.run(file, *flags, "--reference-answer", **options)
    answer = outcome.cases["traffic/visit-7"]["text"]
    for text in public(project, outcome):
        assert "traffic/visit-7" in text and "traffic.jsonl: line 1" in text
        assert "Okonkwo" not in text and "reads '" not in text
        assert not answer or (answer.strip() not in text and "First bad step" not in text)
    assert "Okonkwo" in (project.out / "report.html").read_text()
    shown = project.command("judge", project.out, "--show-requests")
    assert all("Okonkwo" in text for text in public(project, shown)[: 3 + ("raises" in options)])
    assert "Okonkwo" not in project.command("judge", project.out).output


def test_nor_by_a_later_error(project):
    file = project.lines("traffic.jsonl", asking(PRIVATE))
    project.configure(cases=[file, "cases"])
    engine = project.port("""
        def answer(self, query, fault):
            self.seen = [*getattr(self, "seen", []), prompt_of(query)]
            return super().answer(query, fault)

        def close(self):
            raise KeyError(self.seen)
    """)
    outcome = project.run(engine)
    assert "KeyError" in outcome.output
    assert not any("Okonkwo" in text for text in public(project, outcome))


@pytest.mark.parametrize(
    "line",
    [
        {"messages": [{"role": "user", "content": {"text": PRIVATE}}]},
        asking({"type": "image_url", "image_url": {"url": f"{PRIVATE}.png"}}),
        asking("Hi", tools=[PRIVATE]),
    ],
)
def test_nor_by_a_refusal_of_its_line(project, line):
    outcome = project.run(project.lines("traffic.jsonl", line))
    assert (outcome.code, "line 1" in outcome.output, "Okonkwo" in outcome.output) == (2, 1, 0)


def test_nor_by_another_model_or_a_restart_of_their_shared_server(project):
    engine = project.port("""
        def __init__(self, setup):
            super().__init__(setup)
            if setup.options.get("restart") and Path("seen").exists():
                raise SetupError(Path("seen").read_text())

        def answer(self, query, fault):
            with open("seen", "a") as seen:
                print(prompt_of(query), file=seen)
            raise KeyError(Path("seen").read_text())
    """)
    file = project.lines("traffic.jsonl", asking(PRIVATE), asking("Hi"))
    restarted = project.run(f"{file}/", engine, "--out", "restarted", restart=True)
    own = {"name": "own", "model": "model", "cases": [file]}
    project.configure(models=[own, {"model": "model", "cases": ["cases/apple.json"]}])
    for outcome in (restarted, project.run(engine)):
        assert outcome.code and not any("Okonkwo" in text for text in public(project, outcome))


def test_the_config_files_variables_stay_in_that_file(project):
    def run(out, value, **options):
        env = {"SLACK_WEBHOOK_URL": f"https://hooks.example/{value}", "TEAM_ROOM": value}
        project.configure(targets=[{"engine": TARGET, "env": env}])
        return project.run("--out", out, "--engine-env=MODE=quick", **options)

    run("old", "T0-old-room")
    outcome = run("new", "T0-new-room", fault="drift")
    compared = project.command("publish", "new", "--baseline=old", "--dry-run").output
    assert "--engine-env MODE=quick" in outcome.cases["apple"]["repeat"]
    assert not any("-room" in text for text in (*public(project, outcome), compared))
    assert "hooks.example" not in (outcome.out / "recording.jsonl").read_text()


def test_credentials_that_only_the_engine_knows(project):
    engine = project.port("""
        def answer(self, query, fault):
            print("GET https://me:hush1@host/a?X-Amz-Signature=hush2")
            print("Authorization: Bearer hush3456")
            print({"x-api-key": "hush4567", "session_token": "hush5678901234"})
            print(r'https:\\/\\/me:hush7@h /a?b=1&amp;sig=hush8')
            print(r'\\"Authorization\\": \\"Basic hush9ab\\"')
            raise KeyError("/k.png?X-Amz-Signature=hush0 {'Authorization': 'Basic aHhush6=='}")
    """)
    outcome = project.run(engine, "--only=apple")
    written = "".join(path.read_text() for path in project.out.rglob("*") if path.is_file())
    assert "Authorization: Bearer ***" in written and "hush" not in written + outcome.output


def test_inline_pictures_are_not_kept(project):
    noise = np.random.default_rng(0).integers(0, 256, (700, 700, 3), np.uint8)
    Image.fromarray(noise).save(picture := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
    file = project.lines("a.jsonl", asking({"type": "image_url", "image_url": {"url": url}}, "Hi"))
    (left := project.folder / "cache/assets" / ("0" * 64)).parent.mkdir(parents=True)
    left.write_bytes(bytes(2 << 20))
    (scratch := project.folder / "scratch").mkdir()
    project.env["TMPDIR"] = str(scratch)
    assert project.run(file, "--no-media", "--cache-megabytes=1", "--accept=no-media").code == 0
    assert [*left.parent.iterdir(), *scratch.iterdir()] == []


def test_scoring_adds_no_media_to_a_recording_without_and_can_take_it_out(project):
    assert project.run("--no-media", "--out", "bare").code == project.run().code == 0
    for words in (["bare"], [project.out, "--no-media"]):
        outcome = project.command("score", *words, "--out", "scored")
        texts = ((outcome.out / name).read_text() for name in ("recording.jsonl", "report.html"))
        assert outcome.code == 0 and not any("data:image/webp" in text for text in texts)
    assert "data:image/webp" in (project.out / "recording.jsonl").read_text()


@pytest.mark.parametrize("second", ["resumed", "target", "model"])
def test_nor_by_a_shared_server_that_refuses_the_next_start(project, second):
    engine = project.port("""
        def __init__(self, setup):
            super().__init__(setup)
            if Path("seen").exists():
                raise RuntimeError(Path("seen").read_text())

        def answer(self, query, fault):
            Path("seen").write_text(prompt_of(query))
            return super().answer(query, fault)
    """).removeprefix("--engine=")
    project.configure(
        cases=[project.lines("traffic.jsonl", asking(PRIVATE))],
        targets=[{"name": name, "engine": engine} for name in "xy"[: 1 + (second == "target")]],
        **{"models": [{"name": n, "model": "model"} for n in "ab"]} if second == "model" else {},
    )
    outcome = project.run("--accept=no-media")
    if second == "resumed":
        outcome = project.run("--accept=no-media", "--resume")
    assert (outcome.code, "RuntimeError" in outcome.output) == (3, True)
    assert not any("Okonkwo" in text for text in public(project, outcome))

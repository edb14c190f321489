"""Whatever the results hold, it stays text and it fits."""

import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mm_conformance.comparison.changes import compare
from mm_conformance.github import runner
from mm_conformance.github.check import annotations
from mm_conformance.github.markdown import comment_body
from mm_conformance.github.rows import WorkflowJob, from_marker, make_row, merge
from mm_conformance.results.case import CaseResult
from mm_conformance.results.checks import Problem
from mm_conformance.results.tested import Provenance, Side
from tests.github.samples import FAILING, PASSING, context, live_parts, outcome, post

PIECES = ["`", "```", "\n", "\r", "|", "\\", "@octocat", "#1", "<img src=x>", "-->", "[a](b)"]
PIECES += ["::error::", "##[group]", "%0A", ",", "\x1b[2J", "\ud800", "\u2028", " ", "\n# "]
hostile = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=8).map(
    lambda pieces: "".join(pieces) + "x"
)
seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)


def results_of(text):
    failing = CaseResult(text, text, "fail", text, text, text, file="cases/a.json", repeat=text)
    problems, tested = (Problem("fail", f"{text}1"),), Provenance(targets=(Side(engine=text),))
    return outcome(text, failing, problems=problems, tested=tested)


def body_of(text):
    return comment_body([make_row(WorkflowJob(text), context(), results_of(text), None)], context())


def noise(generator, length):
    """Four bytes a character, and no use compressing."""
    return "".join(chr(generator.randrange(0x20000, 0x2A000)) for _ in range(length))


@seeded
@given(hostile)
def test_foreign_text_changes_nothing_outside_code(text):
    assert live_parts(body_of(text).encode().decode()) == live_parts(body_of("x"))


@seeded
@given(text=hostile)
def test_foreign_text_makes_no_workflow_command(text):
    lines = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("builtins.print", lambda line, **_: lines.extend(line.splitlines()))
        runner.say(text)
        runner.annotate(results_of(text), list(annotations(results_of(text), None)))
    commands = [line for line in lines if line.lstrip().startswith("::")]
    assert len(commands) == 2
    assert re.fullmatch(r"::error file=cases/a\.json,line=1,title=[^,:]*::.*", commands[1])
    assert not any("##[" in line for line in lines)


@seeded
@given(
    st.lists(st.tuples(st.sampled_from("ab"), st.integers(1, 4), st.integers(1, 2))), st.randoms()
)
def test_merging_does_not_depend_on_order(jobs, generator):
    rows = [
        make_row(
            WorkflowJob(name), context(sha=str(run) * 40, run=run, attempt=attempt), PASSING, None
        )
        for name, run, attempt in set(jobs)
    ]
    assert merge(generator.sample(rows, len(rows))) == merge(rows) == merge(merge(rows) + rows)


def test_2000_failures_fit_every_limit_and_say_what_was_cut(github, tmp_path, capsys):
    generator = random.Random(0)
    long = [noise(generator, 5000) for _ in range(60)]
    cases = tuple(
        CaseResult(f"{n}{long[n % 60]}", "", "fail", file=f"cases/{n}.json", reason=long[n % 59])
        for n in range(2000)
    )
    results = outcome(long[0], *cases, problems=tuple(Problem("fail", text) for text in long))
    changes = compare(results, PASSING)

    # The stand-in holds requests to GitHub's limits.
    assert post(github, results, changes=changes) == []
    (check,) = github.checks
    for text in (github.comments[0]["body"], check["output"]["summary"]):
        assert "2000 newly failing" in text
        assert f"{2000 - text.count('- **newly failing**')} more cases were cut" in text
        assert "55 more findings were cut" in text
    assert len(check["annotations"]) == 200
    assert "1800 more annotations were cut" in check["output"]["summary"]

    runner.annotate(results, list(annotations(results, changes)))
    errors = capsys.readouterr().out.splitlines()
    assert len(errors) < 10
    assert f"{2000 - len(errors) + 1} more annotations were cut" in errors[0]

    report, summary = tmp_path / "summary.md", tmp_path / "step"
    report.write_text("x" * (2**20 - 1))
    runner.write_summary({"GITHUB_STEP_SUMMARY": str(summary)}, report, results, changes)
    assert summary.stat().st_size <= 2**20
    assert "1950 more cases were cut" in summary.read_text()
    assert "`summary.md` was cut" in summary.read_text()


@pytest.mark.parametrize("plain_names", [True, False])
def test_the_largest_matrix_fits_and_keeps_its_failure(plain_names):
    generator = random.Random(0)
    names = [f"{n:>100}" if plain_names else noise(generator, 100) for n in range(255)]
    rows = [make_row(WorkflowJob(name), context(), PASSING, None) for name in names]
    rows.append(make_row(WorkflowJob("zzz"), context(), FAILING, None))
    body = comment_body(merge(rows), context())
    assert len(body.encode()) <= 65536
    assert "failed in 1 of 256 jobs" in body
    assert "| ` zzz ` | ❌" in body
    assert from_marker(body)[0].name == "zzz"
    if plain_names:
        assert len(from_marker(body)) == 256
    else:
        assert "236 more jobs were cut" in body

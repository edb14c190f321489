"""Whatever a case or a model says, each report keeps its structure."""

import html
import io
import json
import re
import shlex
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from mm_conformance.cases.suite import matches
from mm_conformance.reports.escape import one_line, visible
from mm_conformance.reports.html.page import html_report
from mm_conformance.reports.html.prose import as_html
from mm_conformance.reports.junit import junit
from mm_conformance.reports.progress import Progress
from mm_conformance.reports.repeat import for_the_case
from mm_conformance.reports.results_file.writing import results_json
from mm_conformance.reports.summary import summary
from mm_conformance.reports.terminal import closing_lines
from mm_conformance.results.case import CaseResult, Finding
from mm_conformance.results.checks import Problem
from mm_conformance.results.measures import Candidate, Divergence
from mm_conformance.results.run import Results
from mm_conformance.results.tested import Provenance, Side
from mm_conformance.settings.config import Config

PIECES = [
    *("`", "```", "~~~", "\n", "\r", "|", "\\", "@octocat", "[a](b)", "\n# ", " ", "\t", "*", "'"),
    *("</script>", "<!--", "-->", "]]>", "<img src=x>", "&amp;", "&#0;", '"', "$style", "$(id)"),
    *("::error::", "##[group]", "\x00", "\x1b[2J", "\x85", "\ud800", "\u2028", "\u202e", "\uffff"),
]
hostile = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=8).map(
    lambda pieces: "".join(pieces) + "x"
)
seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


def saying(text):
    """Return results with the text in every field that takes any."""
    candidates = (Candidate(text, -1.0),)
    case = CaseResult(
        *(text, text, "fail", text, text, text),
        file=text,
        tags=(text,),
        repeat=text,
        divergence=Divergence(0, 1, text, candidates, candidates, 1.0, 0.1),
        text=text,
        reference_text=text,
        ruled_out=(text,),
        evidence=text,
        log_tail=text,
        prompt=text,
        trouble=text,
    )
    finding, problem = (
        Finding(text, (text,), case),
        Problem("fail", text, text, False, text),
    )
    side = Side(text, text, text, text, text, text, (text,), {text: text})
    tested = Provenance((side,), (side,))
    return Results((case,), (problem,), (text,), (finding,), (text,), (text,), tested=tested)


@seeded
@given(hostile)
def test_junit(text):
    def tree(text):
        return ElementTree.fromstring(junit(saying(text)).encode())

    assert [node.tag for node in tree(text).iter()] == [node.tag for node in tree("x").iter()]
    assert tree(text).find(".//testcase").get("name") == one_line(text)


@seeded
@given(hostile)
def test_markdown(text):
    def outside_code(text):
        blocks = MarkdownIt("commonmark").enable("table").parse(summary(saying(text)))
        tokens = [token for block in blocks for token in block.children or [block]]
        return [(token.type, token.content if token.type == "text" else "") for token in tokens]

    assert outside_code(text) == outside_code("x")


class Markup(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html_report(saying(text), {}).encode().decode())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, attributes))

    def handle_data(self, data):
        self.texts.append(data)


@seeded
@given(hostile)
def test_html(text):
    page = Markup(text)
    # A name between backticks is shown as code, which is the only element that text can make.
    assert [tag for tag in page.tags if tag != ("code", [])] == [
        tag for tag in Markup("x").tags if tag != ("code", [])
    ]
    assert html.unescape(re.sub("</?code>", "`", as_html(text))) == text
    assert visible(text) in page.texts
    (cases,) = (part for part in page.texts if part.startswith('{"targets"'))
    assert "<" not in cases
    assert json.loads(cases)["rows"][0]["id"] == visible(text)


@seeded
@given(hostile)
def test_results_json(text):
    (case,) = json.loads(results_json(saying(text)).encode())["cases"]
    assert case["id"] == case["reason"] == case["text"] == text


@seeded
@given(hostile)
def test_terminal(text):
    results = saying(text)
    progress = Progress(stream := io.StringIO())
    progress.advance(text)
    progress.result(results.cases[0])
    for line in closing_lines(results, Path("out")):
        progress.say(line)
    assert not re.search(r"(?m)^\s*::|##\[|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]", stream.getvalue())


@seeded
@given(hostile)
def test_the_command_to_repeat_a_case_selects_it(text):
    words = shlex.split(for_the_case("mm-conformance run", saying(text).cases[0], Config()))
    pattern = words[3] if words[2] == "--only" else words[2].removeprefix("--only=")
    assert len(words) <= 4
    assert matches(text, pattern) and not matches(f"other{text}", pattern)

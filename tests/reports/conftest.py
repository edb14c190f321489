import pytest

from mm_conformance.cases.discovery import bundled_root
from testbed.browser import Page, chromium, requested
from testbed.components import program
from testbed.fakes.project import TARGET, Project
from testbed.fakes.toy import WORDS

HOSTILE = (
    '</script><script>document.title="owned"</script><img src=x onerror="document.title=1">'
    "<!-- $style ${script} &amp; \x1b[2J\u202e"
)


@pytest.fixture(scope="package")
def hostile():
    return HOSTILE


@pytest.fixture(scope="package")
def compared(tmp_path_factory):
    """A healthy target and one that swaps channels, on every kind of case."""
    faulty = {"fault": "channels-swapped", "when": "Describe"}
    targets = [
        {"name": "healthy", "engine": TARGET},
        {"name": "<b>port</b>", "engine": TARGET, "options": faulty},
    ]
    project = Project(tmp_path_factory.mktemp("compared"), ["apple"], targets=targets)
    project.model(words=[f"{word}<i>" for word in WORDS])
    apple, assets = project.picture("apple"), bundled_root() / "assets"
    project.case("apple-again", prompt="Name it.", asset=apple, tags=["fruit"])
    project.case("batch", prompt="Name it.", asset=apple, max_tokens=[8, 12], resize_factor=[1] * 6)
    project.case(
        "clip", prompt="Name it.", asset={"path": str(assets / "ball.mp4"), "num_frames": 4}
    )
    project.case("speech", prompt="Name it.", asset=str(assets / "phone-8k.wav"))
    project.case("<u>hostile", prompt=HOSTILE)
    outcome = project.run("--diagnosis-seconds=60")
    assert outcome.code == 1, outcome.output
    return outcome


@pytest.fixture(scope="package")
def browser():
    with chromium(program("chromium"), program("chromedriver")) as driver:
        yield driver


@pytest.fixture
def page(browser, compared):
    """Whatever a test does, the page asks for nothing but itself, and logs no error."""
    page = Page(browser)
    page.resize(1400)
    page.open(compared.out)
    yield page
    assert {url.partition("#")[0] for url in requested(browser)} == {page.url}
    assert browser.get_log("browser") == []

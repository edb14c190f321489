"""Progress, colour, help and completion."""

import io
import os
import pty
import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest

from mm_conformance.cli.main import main
from mm_conformance.reports import progress as progress_module
from mm_conformance.reports.progress import Progress
from testbed.components import ROOT, program
from testbed.fakes.project import Project

COMMANDS = [name for name, each in main.commands.items() if not each.hidden]
COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def on_a_terminal(project, **variables):
    ours, theirs = pty.openpty()
    env = {**project.env, "TERM": "xterm", "NO_COLOR": "", **variables}
    command = [sys.executable, "-m", "mm_conformance", "run"]
    with subprocess.Popen(command, cwd=project.folder, env=env, stdout=theirs, stderr=theirs):
        os.close(theirs)
        output = b""
        try:
            while chunk := os.read(ours, 4096):
                output += chunk
        except OSError:  # How Linux says that the other end has closed.
            pass
    os.close(ours)
    return output.decode()


def test_a_terminal_gets_colour_and_one_line_of_status(tmp_path):
    output = on_a_terminal(Project(tmp_path))
    assert COLOUR.search(output)
    assert re.search(r"\r\x1b\[Ktoy: 1/3, \d+:\d\d left \(after apple\)\r\x1b", output)


def test_no_color_is_obeyed(tmp_path):
    output = on_a_terminal(Project(tmp_path), NO_COLOR="1")
    assert "Conforms" in output and not COLOUR.search(output)


def test_elsewhere_lines_are_plain_and_chatter_stays_in_the_logs(tmp_path):
    project = Project(tmp_path, ["café"])
    project.env["PYTHONIOENCODING"] = "ascii"
    quiet = project.run(say="\x1b[31mchatter")
    assert quiet.output.splitlines()[-1] == "PASS  Conforms (1 pass)"
    assert "caf\\xe9" in quiet.output
    assert "chatter" in (project.out / "logs/toy.log").read_text()
    assert not re.search("chatter|\x1b", quiet.output)
    verbose = project.run("--verbose", say="\x1b[31mchatter")
    assert verbose.output.count("toy | \\x1b[31mchatter\n") == 1


def test_a_closed_pipe_does_not_cost_the_run(tmp_path):
    project = Project(tmp_path)
    process = project.start()
    process.stdout.close()
    assert process.wait() == 0
    assert '"verdict": "pass"' in (project.out / "results.json").read_text()


def test_time_left_follows_the_pace_so_far(monkeypatch):
    now = 0
    monkeypatch.setattr(progress_module.time, "monotonic", lambda: now)
    progress = Progress(stream := io.StringIO())
    progress.begin("vllm", 4)
    now = 25
    progress.advance("a")
    assert stream.getvalue() == "vllm: 1/4, 1:15 left (after a)\n"


@pytest.mark.parametrize(
    "bar",
    [
        "(…)main/model.safetensors:  {}%|██▊       | {}M/500M [00:00<00:01, 60.1MB/s]\x1b[A",
        "Reconstructing (incomplete total...):  {}%|██▊       |  {}MB /  500MB            \x1b[A"
        "\rDownloading bytes: ██▊       | 41.9MB            \x1b[A",
    ],
    ids=["hf_hub_download", "snapshot_download"],
)
def test_a_download_shows_its_time_left(tmp_path, monkeypatch, bar):
    now, log = 0, tmp_path / "engine.log"
    monkeypatch.setattr(progress_module.time, "monotonic", lambda: now)
    progress = Progress(stream := io.StringIO())
    progress.loading("vllm")
    for percent in (20, 40):
        now += 30
        log.write_text(f"loading\n\r{bar.format(percent, 5 * percent)}", "utf-8")
        progress.waiting(log)
    assert stream.getvalue().endswith("vllm: 1:00, downloading 200MB of 500MB, 1:30 left\n")


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_examples_that_the_command_takes(command, name):
    text = command(name, "--help").output.replace("\\\n", "")
    examples = re.findall(
        rf'mm-conformance {name}\b([^)\n]*)(?:\)")?$', text.split("Example")[1], re.M
    )
    assert examples
    each = main.commands[name]
    for words in examples:
        each.make_parser(click.Context(each, **each.context_settings)).parse_args(
            shlex.split(words)
        )


def test_help_and_the_package_import_nothing_heavy():
    code = "import sys, mm_conformance.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "PIL", "jsonschema", "docker", "requests", "torch"} & set(loaded)


@pytest.mark.parametrize(
    ("line", "offered"),
    [("val", "validate"), ("run --engine vl", "vllm"), ("run --dtype bf", "bfloat16")],
)
def test_bash_completes(tmp_path, line, offered):
    script = f"""
        eval "$(mm-conformance completion bash)"
        COMP_WORDS=(mm-conformance {line}); COMP_CWORD={len(line.split())}
        _mm_conformance_completion mm-conformance; echo "${{COMPREPLY[@]}}"
    """
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.check_output([program("bash"), "-c", script], cwd=tmp_path, env=env)
    assert done.decode().split() == [offered]
    assert not list(tmp_path.iterdir())


def test_the_reference_of_flags_and_inputs_is_current():
    text = subprocess.check_output([sys.executable, ROOT / "scripts/make-reference.py"]).decode()
    assert text == (ROOT / "docs/reference.md").read_text("utf-8"), (
        "run: python scripts/make-reference.py > docs/reference.md"
    )

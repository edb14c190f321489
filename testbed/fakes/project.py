"""A folder with cases, a toy model and a config file, in which the real command is run."""

import json
import os
import subprocess
import sys
import textwrap
import time
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from testbed.fakes.forking import can_fork, run_forked

TOY = Path(__file__).with_name("toy.py")
TARGET, REFERENCE = f"{TOY}:Target", f"{TOY}:Reference"
SERVING, WAVES = (f"{TOY.with_name('serving.py')}:{name}" for name in ("Serving", "Waves"))
SAMPLER = f"{TOY.with_name('sampling.py')}:Sampler"
# Generous, since it only keeps a broken test from hanging on a busy machine.
PATIENCE = 120


@dataclass(frozen=True)
class Outcome:
    code: int
    output: str
    """Standard output and standard error together."""
    out: Path

    @property
    def results(self):
        return json.loads((self.out / "results.json").read_text())

    @property
    def cases(self):
        return {case["id"]: case for case in self.results["cases"]}

    @property
    def statuses(self):
        return {case["id"]: case["status"] for case in self.results["cases"]}


class Project:
    """Starts with a case on a picture of its own for each name. Its prompt holds that name."""

    def __init__(self, folder, cases=("apple", "birch", "cedar"), **config):
        self.folder = Path(folder)
        self.out = self.folder / "mm-conformance-out"
        self.env = {
            **os.environ,
            "MM_CONFORMANCE_CACHE_DIR": str(self.folder / "cache"),
            "TOY_PROJECT": str(self.folder),
            "OPENBLAS_NUM_THREADS": "1",
        }
        self.config = {
            "cases": ["cases"],
            "model": "model",
            "reference": REFERENCE,
            "targets": [{"name": "toy", "engine": TARGET}],
            "diagnosis_seconds": 0,
        }
        self.configure(**config)
        self.model()
        for name in cases:
            self.case(name, prompt=f"Describe the {name}.", asset=self.picture(name))

    def write(self, name, data):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(data))
        return path

    def configure(self, **fields):
        self.config.update(fields)
        self.write("mm-conformance.json", self.config)

    def model(self, name="model", **settings):
        return self.write(f"{name}/toy.json", settings).parent

    def case(self, case_id, **fields):
        return self.write(f"cases/{case_id}.json", {"max_tokens": 12, **fields})

    def port(self, code):
        """Write the toy with a class `Port` of this body, and return the flag that runs it."""
        body = textwrap.indent(textwrap.dedent(code), "    ")
        (self.folder / "port.py").write_text(f"{TOY.read_text()}\n\nclass Port(Target):\n{body}")
        return "--engine=port.py:Port"

    def lines(self, name, *requests):
        """Write a JSONL file."""
        (self.folder / name).write_text("".join(f"{json.dumps(each)}\n" for each in requests))
        return name

    def picture(self, name):
        path = self.folder / "pictures" / f"{name}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        random = np.random.default_rng(zlib.crc32(name.encode()))
        blocks = Image.fromarray(random.integers(0, 256, (4, 4, 3), np.uint8))
        blocks.resize((48, 32), Image.Resampling.NEAREST).save(path)
        return str(path)

    def start(self, *arguments, **options):
        """Start the command in a new interpreter. Keyword arguments are the toy's options."""
        return subprocess.Popen(
            [sys.executable, "-m", "mm_conformance", *_words(arguments, options)],
            cwd=self.folder,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )

    def finish(self, process):
        try:
            output = process.communicate(timeout=PATIENCE)[0]
        finally:
            process.kill()
        return self._outcome(process.args, process.returncode, output)

    def command(self, *arguments, **options):
        """Run the command to its end."""
        if not can_fork(self.env):
            return self.finish(self.start(*arguments, **options))
        words = _words(arguments, options)
        return self._outcome(words, *run_forked(words, self.folder, self.env, PATIENCE))

    def _outcome(self, words, code, output):
        out = self.folder / words[words.index("--out") + 1] if "--out" in words else self.out
        return Outcome(code, output, out)

    def run(self, *arguments, **options):
        return self.command("run", *arguments, **options)

    def stress(self, *arguments, **options):
        return self.command("stress", *arguments, **options)

    def processes(self):
        """The living processes that descend from this project's commands."""
        return [
            process
            for process in psutil.process_iter(["environ", "status"])
            if (process.info["environ"] or {}).get("TOY_PROJECT") == str(self.folder)
            and process.info["status"] != psutil.STATUS_ZOMBIE
        ]


def _words(arguments, options):
    """No arguments means `run`."""
    flags = [f"--engine-option={key}={json.dumps(value)}" for key, value in options.items()]
    return [*map(str, arguments or ["run"]), *flags]


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.02)

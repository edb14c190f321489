"""Random sequences of commands and edits on the toy, each result held to a fresh, cold run.

A `State` is all that a verdict can depend on. Each result folder remembers the state that its
result claims to be about, and the oracle is a run on that state in a new folder with no cache.
"""

import random
import shutil
from dataclasses import dataclass, fields, replace
from pathlib import Path

from PIL import Image

from tests.fakes.project import TOY, Project

PORT = """
import os, sys
sys.path.append(os.path.dirname(__file__))
import port_kernels

_Target = Target

class Target(_Target):
    def answer(self, query, fault):
        is_broken = (
            {is_broken}
            or port_kernels.IS_BROKEN
            or self.setup.options["image_token"] == "<picture>"
            or os.environ["TOY_BACKEND"] == "new"
            or os.environ["TOY_KERNEL"] == "new"
        )
        is_hit = is_broken and "birch" in prompt_of(query) or "cursed" in prompt_of(query)
        is_dark = any(item.data.max() < 200 for item in query.media)
        return super().answer(query, "mirrored" if is_hit or is_dark else fault)
"""
BROKEN_REFERENCE = """
_features = features
features = lambda item: -_features(item)
"""


@dataclass(frozen=True)
class State:
    """Everything conforms while all are false, and also with `loose` or `int8` alone."""

    # What the target saw or was.
    adapter: bool = False
    kernels: bool = False
    option: bool = False
    variable: bool = False
    inherited: bool = False
    converted: bool = False
    noisy: bool = False
    int8: bool = False
    # What `score` reads again.
    model: bool = False
    case: bool = False
    media: bool = False
    reference: bool = False
    loose: bool = False
    """The policy."""


SWITCHES = [field.name for field in fields(State)]
READ_BY_SCORE = SWITCHES[SWITCHES.index("model") :]


def lay_out(folder, state):
    project = Project(folder, ("apple", "cedar"), reference="reference.py:Reference")
    project.model(seed=int(state.model))
    project.model("converted", seed=int(state.converted))
    picture = project.picture("birch")
    if state.media:
        Image.open(picture).point(lambda value: value * 3 // 4).save(picture)
    project.case("birch", prompt=f"Describe the {'cursed ' * state.case}birch.", asset=picture)
    toy = TOY.read_text()
    (folder / "port.py").write_text(toy + PORT.format(is_broken=state.adapter))
    (folder / "port_kernels.py").write_text(f"IS_BROKEN = {state.kernels}\n")
    (folder / "reference.py").write_text(toy + BROKEN_REFERENCE * state.reference)
    options = {"image_token": "<picture>" if state.option else "<a-photo>"}
    target = {
        "name": "toy",
        "engine": "port.py:Target",
        "model": "converted",
        "options": options | {"noise": 3.5 if state.noisy else 1, "weights": state.int8},
        "declare": ["int8"] * state.int8,
        "env": {"TOY_BACKEND": "new" if state.variable else "old"},
    }
    project.configure(targets=[target], policy={"check": "top-k" if state.loose else "noise"})
    project.env["TOY_KERNEL"] = "new" if state.inherited else "old"
    return project


@dataclass(frozen=True)
class Wrong:
    kind: str
    command: str
    changed: tuple[str, ...]
    """Since the recordings that the command went on from."""


class Machine:
    def __init__(self, folder, seed):
        self.folder, self.dice = Path(folder), random.Random(seed)
        self.state, self.claims, self.oracles = State(), {}, {}
        self.project = lay_out(self.folder / "project", self.state)
        self.steps, self.codes, self.wrong = 0, [], []

    def walk(self, steps):
        while self.steps < steps:
            self.dice.choice([self.go_on, self.go_on, self.in_shards])()
            # Back to health, mostly, or no result would be green.
            kept = {name: getattr(self.state, name) for name in ("int8", "loose")}
            if self.dice.random() < 0.85:
                self.become(State(**kept))
        return self

    def go_on(self):
        out = self.dice.choice("ab")
        if out not in self.claims or self.dice.random() < 0.8:
            self.start(self.dice.choice(["run", "run", "record"]), out)
        for _ in range(self.dice.randint(1, 3)):
            self.edit()
            out = self.dice.choice([self.resume, self.score, self.score, self.judge])(out)

    def in_shards(self):
        verb, numbers = self.dice.choice(["run", "run", "record"]), self.dice.sample([1, 2], 2)
        self.start(verb, "shard-1", f"--shard={numbers[0]}/2")
        self.edit()
        self.start(verb, "shard-2", f"--shard={numbers[1]}/2")
        shards = self.dice.sample(["shard-1", "shard-2"], 2)
        self.command(["merge", *shards], "merged", self.state, self.claims["shard-1"])
        if self.codes[-1] != 2:
            self.dice.choice([self.score, self.judge])("merged")

    def edit(self):
        what = self.dice.choice([*SWITCHES, "int8", "loose", "noisy", "reference", "cache", None])
        if what == "cache":
            self.steps += 1
            # Dice of their own, so that the number of entries does not change the sequence.
            dice = random.Random(self.dice.random())
            for entry in sorted((self.project.folder / "cache").rglob("*.npz")):
                dice.choice([entry.unlink, lambda: None, lambda e=entry: e.write_text("?")])()
        elif what:
            self.become(replace(self.state, **{what: not getattr(self.state, what)}))

    def become(self, state):
        self.steps += state != self.state
        self.state, self.project = state, lay_out(self.project.folder, state)

    def start(self, verb, out, *flags):
        small = ["--cache-megabytes=1"] * self.dice.randint(0, 1)
        self.command([verb, *flags, *small], out, self.state, self.state)

    def resume(self, out):
        recording = self.project.folder / out / "recording.jsonl"
        if out == "merged":
            return out
        if self.dice.random() < 0.4:
            content = recording.read_bytes()
            recording.write_bytes(content[: int(len(content) * self.dice.uniform(0.5, 1))])
        return self.command(["run", "--resume"], out, self.state, self.claims[out]) or out

    def score(self, source):
        now = {name: getattr(self.state, name) for name in READ_BY_SCORE}
        claim, out = replace(self.claims[source], **now), self.dice.choice([source, "a", "b"])
        words = ["score", source, "--config=mm-conformance.json"]
        return self.command(words, out, claim, self.claims[source]) or source

    def judge(self, source):
        claim, words = self.claims[source], ["judge", source]
        if self.dice.random() < 0.3:
            claim = replace(claim, loose=self.state.loose)
            words.append("--config=mm-conformance.json")
        out = self.dice.choice([source, "a", "b"])
        return self.command(words, out, claim, self.claims[source]) or source

    def command(self, words, out, claim, before):
        """Returns the folder, unless the command was refused."""
        self.steps += 1
        outcome = self.project.command(*words, "--out", out)
        self.codes.append(outcome.code)
        changed = tuple(n for n in SWITCHES if getattr(claim, n) != getattr(before, n))
        name = " ".join(word for word in words if word in (words[0], "--resume"))
        name += " of int8" * claim.int8
        if outcome.code == 2:
            if not changed and "dequantised weights" not in outcome.output:
                self.wrong.append(Wrong("refused", name, changed))
            return None
        self.claims[out] = claim
        verdict, is_whole = outcome.results["verdict"], len(outcome.cases) == 3
        if is_whole and verdict != "error" and verdict != self.oracle(claim):
            kind = "false green" if verdict == "pass" else "false alarm"
            self.wrong.append(Wrong(kind, name, changed))
        return out

    def oracle(self, state):
        if state not in self.oracles:
            fresh = self.folder / "fresh"
            self.oracles[state] = lay_out(fresh, state).run().results["verdict"]
            shutil.rmtree(fresh)
        return self.oracles[state]

"""Random sequences of commands, edits and interruptions on the toy, each result held to an oracle.

Each result folder has a `Claim`: what its result says that it is about. There are two oracles. One
is a cold, uninterrupted run on the claimed state, in a new folder with no cache. The other is a
count: the engine logs every answer that it gives, and the recording must have scored just those.
"""

import json
import random
import shutil
import signal
from dataclasses import dataclass, replace
from pathlib import Path

from testbed.sequences.world import (
    NAMES,
    POLICY,
    PRIVATE,
    READ_BY_SCORE,
    SERVERS,
    SWITCHES,
    State,
    lay_out,
)

_WITH_CONFIG = "--config=mm-conformance.json"


@dataclass(frozen=True)
class Claim:
    state: State
    servers: frozenset[str]
    """The unseen faults under which its answers were given. A resumed run can have several."""
    answers: tuple[str, ...] | None
    """The engine's log of them. None once it cannot be known which of them the recording keeps."""
    statuses: dict[str, str] | None = None
    """Of a whole and finished run."""
    verdict: str = "error"
    is_answered: bool = False
    """Whether the engine has answered every case, with no crash."""
    is_superseded: bool = False
    """A later `run` into its folder, fresh or resumed, was mistyped or refused."""


@dataclass(frozen=True)
class Wrong:
    kind: str
    command: str
    step: int


class Machine:
    def __init__(self, folder, seed):
        self.folder, self.dice = Path(folder), random.Random(seed)
        self.state, self.claims, self.oracles = State(), {}, {}
        self.project = lay_out(self.folder / "project", self.state)
        self.steps, self.history, self.wrong = 0, [], []

    @property
    def codes(self):
        return [code for _, code, _ in self.history]

    def walk(self, steps):
        while self.steps < steps:
            self.dice.choice([self.go_on, self.go_on, self.start_again, self.in_shards])()
            # Back to health, mostly, or no result would be green.
            if self.dice.random() < 0.85:
                kept = {name: getattr(self.state, name) for name in ("int8", "loose")}
                shape = {name: self.dice.random() < 0.4 for name in ("models", "jsonl")}
                excused = [{}, {}, {"server": "birch", "known": True}]
                excused.append({"server": "crash", "known_crash": True})
                self.become(State(**kept, **shape, **self.dice.choice(excused)))
        return self

    def go_on(self):
        out = self.dice.choice("ab")
        if out not in self.claims or self.dice.random() < 0.8:
            self.start(self.dice.choice(["run", "run", "record"]), out)
        for _ in range(self.dice.randint(1, 3)):
            self.edit()
            steps = [self.resume, self.score, self.score, self.judge, self.compare]
            out = self.dice.choice(steps)(out)

    def start_again(self):
        """A run, a change that nothing shows, and a fresh run that does not get to its end."""
        out = self.dice.choice("ab")
        self.start("run", out)
        self.change_the_server()
        if self.dice.random() < 0.7:
            place = self.dice.choice(["engine", "engine", "reference"])
            number = self.dice.choice([signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
            order = self.project.folder / "interruption"
            order.write_text(f"{place} {self.dice.randint(0, 3 * (place == 'engine'))} {number:d}")
            self.start("run", out)
            order.unlink(missing_ok=True)
        elif out in self.claims:
            self.command(["run", self.dice.choice(["--no-such-flag", "--only=nothing"])], out)
            self.claims[out] = replace(self.claims[out], is_superseded=True)
        if self.dice.random() < 0.3:
            self.dice.choice([self.change_the_server, lambda: self.compare(out)])()
        self.dice.choice([self.resume, self.resume, self.resume, self.judge])(out)

    def in_shards(self):
        verb, numbers = self.dice.choice(["run", "run", "record"]), self.dice.sample([1, 2], 2)
        self.start(verb, "shard-1", f"--shard={numbers[0]}/2")
        self.edit()
        self.start(verb, "shard-2", f"--shard={numbers[1]}/2")
        shards = self.dice.sample(["shard-1", "shard-2"], 2)
        one, other = (self.claims[name] for name in shards)
        claim = Claim(other.state, one.servers | other.servers, one.answers + other.answers)
        if self.dice.random() < 0.5:  # As a workflow's pattern finds them.
            found = (self.project.folder / name for name in shards)
            shards = [path for folder in found for path in folder.rglob("recording.jsonl")]
        if self.reported(["merge", *shards], "merged", claim, one) == "merged":
            self.dice.choice([self.score, self.judge, self.compare])("merged")

    def edit(self):
        weighty = ["int8", "loose", "noisy", "reference", "known", "server", "server"]
        what = self.dice.choice([*SWITCHES, *weighty, "cache", None])
        if what == "cache":
            self.steps += 1
            # Dice of their own, so that the number of entries does not change the sequence.
            dice = random.Random(self.dice.random())
            for entry in sorted((self.project.folder / "cache").rglob("*.npz")):
                dice.choice([entry.unlink, lambda: None, lambda e=entry: e.write_text("?")])()
        elif what == "server":
            self.change_the_server()
        elif what:
            self.become(replace(self.state, **{what: not getattr(self.state, what)}))

    def change_the_server(self):
        self.become(replace(self.state, server=self.dice.choice(["", *SERVERS])))

    def become(self, state):
        self.steps += state != self.state
        self.state, self.project = state, lay_out(self.project.folder, state)

    def start(self, verb, out, *flags):
        words = [verb, *flags, *["--cache-megabytes=1"] * self.dice.randint(0, 1)]
        outcome, given = self.command(words, out)
        claim = Claim(self.state, frozenset([self.state.server]), given)
        self.claims[out] = claim
        self.hold(outcome, out, claim, claim)

    def resume(self, out):
        if out == "merged":
            return out
        before, recording = self.claims[out], self.project.folder / out / "recording.jsonl"
        is_torn = self.dice.random() < 0.3 and recording.exists() and not before.state.models
        if is_torn:
            content = recording.read_bytes()
            recording.write_bytes(content[: int(len(content) * self.dice.uniform(0.5, 1))])
            before = self.claims[out] = replace(before, answers=None, is_answered=False)
        outcome, given = self.command(["run", "--resume"], out)
        earlier, recorded = before.answers, _count(outcome.out)[0]
        may_begin = before.is_superseded or before.state.models != self.state.models
        if (before.is_superseded and before.is_answered) or (may_begin and recorded == len(given)):
            earlier = ()
        elif may_begin and self.state.models:  # Each model may have begun again, or gone on.
            earlier = None
        servers = {self.state.server, *(before.servers if earlier != () else ())}
        claim = Claim(self.state, frozenset(servers), None if earlier is None else earlier + given)
        self.hold(outcome, out, claim, before)
        return out

    def score(self, source):
        before = self.claims[source]
        now = replace(before.state, **{name: getattr(self.state, name) for name in READ_BY_SCORE})
        out, words = self.dice.choice([source, "a", "b"]), ["score", source, _WITH_CONFIG]
        return self.reported(words, out, replace(before, state=now), before) or source

    def judge(self, source):
        before, words = self.claims[source], ["judge", source]
        state, out = before.state, self.dice.choice([source, "a", "b"])
        if self.dice.random() < 0.3:
            state = replace(state, **{name: getattr(self.state, name) for name in POLICY})
            words.append(_WITH_CONFIG)
        return self.reported(words, out, replace(before, state=state), before) or source

    def compare(self, new):
        old = self.dice.choice(sorted(self.claims))
        before, now = self.claims[old], self.claims[new]
        code = self.command(["compare", old, new], None)[0].code
        if now.is_superseded and code == 0:
            self.blame("a stale comparison")
        if before.statuses and now.statuses and not (before.is_superseded or now.is_superseded):
            is_worse = any(
                now.statuses.get(c) not in (s, "pass") for c, s in before.statuses.items()
            )
            if code == 0 and (is_worse or (before.verdict, now.verdict) == ("pass", "fail")):
                self.blame("kinder than the runs")
            if code != 0 and before == now and "pass" in now.statuses.values():
                self.blame("false alarm")
        return new

    def command(self, words, out):
        """Return the outcome, and the answers that the engine gave meanwhile."""
        self.steps += 1
        log = self.project.folder / "answers.log"
        log.write_text("")
        outcome = self.project.command(*words, *(["--out", out] if out else []))
        self.history.append((" ".join(map(str, [*words, out])), outcome.code, self.state))
        posted = (outcome.out / name for name in ("summary.md", "junit.xml"))
        if PRIVATE in outcome.output + "".join(p.read_text() for p in posted if p.exists()):
            self.blame("a leak")
        if "Traceback" in outcome.output and "a bug in" in outcome.output:
            self.blame("a bug")
        return outcome, tuple(log.read_text().splitlines())

    def reported(self, words, out, claim, before):
        """Run a command that starts no engine. Return its folder, unless it was refused."""
        outcome = self.command(words, out)[0]
        if before.is_superseded and outcome.code == 0:
            self.blame("a stale result")
        return self.hold(outcome, out, replace(claim, is_superseded=False), before)

    def hold(self, outcome, out, claim, before):
        """Hold a command's result to the oracles. `before` is the claim that it went on from."""
        if outcome.code == 2 or _has_a_refused_model(outcome):
            is_changed = any(
                getattr(claim.state, name) != getattr(before.state, name)
                for name in NAMES
                if name != "server"
            )
            is_begun = before.statuses or before.answers
            has_cause = is_changed or before.is_superseded or not is_begun
            if not has_cause and not any(map(outcome.output.__contains__, _FAIR_REFUSALS)):
                self.blame("refused")
            # Some of several models may have gone through. No claim can describe that folder.
            if out in self.claims:
                self.forget(out)
            return None
        results = outcome.results
        is_whole = results["complete"] and not results["shard"]
        is_answered = not results["problems"] and not any(
            case["reason"] == "not run" or "SIGSEGV" in case["reason"] for case in results["cases"]
        )
        claim = replace(claim, verdict=results["verdict"], is_answered=is_answered)
        self.claims[out] = replace(claim, statuses=outcome.statuses if is_whole else None)
        recorded, scored = _count(outcome.out)
        if claim.answers is not None and recorded != len(claim.answers):
            self.blame("answers that were not given, or not kept")
        if results["complete"] and scored != recorded:
            self.blame("answers that were not judged")
        excused = "birch" if claim.state.known else "nothing"
        wrong = [a for a in claim.answers or () if a.startswith("wrong") and excused not in a]
        if results["verdict"] == "pass" and wrong:
            self.blame("false green")
        # Which case a first answer falls on, and so whether it is excused, depends on the order.
        if is_whole and not ("first" in claim.servers and claim.state.known):
            expected = {self.oracle(replace(claim.state, server=each)) for each in claim.servers}
            is_mixed = len(claim.servers) > 1 and expected != {"pass"}
            if results["verdict"] not in expected and not is_mixed:
                self.blame("false green" if results["verdict"] == "pass" else "false alarm")
        return out

    def forget(self, out):
        """After a refusal, a folder of one model is as it was, but may now be outdated."""
        claim = self.claims[out]
        if claim.state.models or self.state.models or "--resume" not in self.history[-1][0]:
            shutil.rmtree(self.project.folder / out)
            self.claims[out] = Claim(self.state, frozenset(), ())
        else:
            self.claims[out] = replace(claim, statuses=None, is_superseded=True)

    def blame(self, kind):
        self.wrong.append(Wrong(kind, self.history[-1][0], len(self.history) - 1))

    def oracle(self, state):
        if state not in self.oracles:
            fresh = self.folder / "fresh"
            self.oracles[state] = lay_out(fresh, state).run().results["verdict"]
            shutil.rmtree(fresh)
        return self.oracles[state]


# `run` removes a target's weights after its verdict, and an interruption can come before a model
# has a recording.
_FAIR_REFUSALS = ("dequantised weights", "recording.jsonl: No such file")


def _has_a_refused_model(outcome):
    """A command that is refused for one model still exits 1 if another model fails."""
    if outcome.code != 1 or "interrupted" in outcome.output:
        return False
    judged = {case["id"].partition("/")[0] for case in outcome.results["cases"]}
    return any(scope["model"] not in (None, *judged) for scope in outcome.results["problem_scopes"])


def _count(out):
    """Count the answers in a folder's recordings, and those of them that have scores."""
    answers, scores = {}, {}
    index = out / "recording.jsonl"
    names = json.loads(index.read_text().partition("\n")[0]).get("models") if index.exists() else ()
    for path in [out / "models" / name / index.name for name in names] if names else [index]:
        for line in path.read_text().split("\n")[:-1] if path.exists() else ():
            entry = json.loads(line)
            key = path, entry.get("case"), entry.get("attempt")
            if given := (entry.get("answered") or entry).get("answers"):
                answers[key] = len(given)
            if entry["entry"] == "scores":
                scores[key] = len(entry["readings"])
    return sum(answers.values()), sum(scores.values())

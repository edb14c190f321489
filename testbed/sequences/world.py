"""A project on the toy, in every state that the random sequences can put it in."""

from dataclasses import dataclass, fields

from PIL import Image

from testbed.fakes.project import TOY, Project

PRIVATE = "confidential"
"""A word that stands only in the request from a JSONL file."""
SERVERS = ("birch", "first", "model-b", "crash", "wrong-then-crash")
"""The faults that the engine can have with no change to anything that a manifest could see."""

_BOTH = """
import psutil

def interrupt_if_due(place):
    "Signal the harness, the parent of this worker's guardian, if the project's order says so."
    order = Path("interruption")
    if order.exists() and (words := order.read_text().split())[0] == place:
        order.write_text(f"{place} {int(words[1]) - 1} {words[2]}")
        if not int(words[1]):
            order.unlink()
            psutil.Process().parent().parent().send_signal(int(words[2]))
            time.sleep(600)
"""
_PORT = """
sys.path.append(os.path.dirname(__file__))
import port_kernels

_Target = Target

class Target(_Target):
    has_answered = False

    def answer(self, query, fault):
        prompt, server = prompt_of(query), Path("server").read_text()
        if "then" not in prompt:  # Between cases, so that no answer is on its way.
            interrupt_if_due("engine")
        elif "crash" in server:
            segfault()
        is_broken = (
            {is_broken}
            or port_kernels.IS_BROKEN
            or self.setup.options["image_token"] == "<picture>"
            or os.environ["TOY_BACKEND"] == "new"
            or os.environ["TOY_KERNEL"] == "new"
        )
        is_hit = is_broken and "birch" in prompt or "cursed" in prompt
        is_dark = any(item.data.max() < 200 for item in query.media)
        is_nan = dict(
            birch="birch" in prompt,
            first=not self.has_answered,
            model_b=self.setup.model == "model-b",
            wrong_then_crash="cedar" in prompt,
        ).get(server.replace("-", "_"), False)
        self.has_answered = True
        with open("answers.log", "a") as log:
            print("wrong" if is_nan else "right", prompt, file=log)
        fault = "nan" if is_nan else "mirrored" if is_hit or is_dark else fault
        return super().answer(query, fault)
"""
_REFERENCE = """
interrupt_if_due("reference")
"""
BROKEN_REFERENCE = """
_features = features
features = lambda item: -_features(item)
"""


@dataclass(frozen=True)
class State:
    """All that a verdict can depend on. Everything conforms while all are false."""

    # The shape of the run.
    models: bool = False
    jsonl: bool = False
    server: str = ""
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
    # The policy.
    loose: bool = False
    known: bool = False
    known_crash: bool = False


NAMES = [field.name for field in fields(State)]
SWITCHES = NAMES[NAMES.index("adapter") :]
READ_BY_SCORE = NAMES[NAMES.index("model") :]
POLICY = NAMES[NAMES.index("loose") :]


def lay_out(folder, state):
    project = Project(folder, ("apple",), reference="reference.py:Reference")
    for name, seed in (("model", state.model), ("converted", state.converted), ("model-b", 2)):
        project.model(name, seed=int(seed))
    (folder / "server").write_text(state.server)
    _write_cases(project, state)
    toy = TOY.read_text() + _BOTH
    (folder / "port.py").write_text(toy + _PORT.format(is_broken=state.adapter))
    (folder / "port_kernels.py").write_text(f"IS_BROKEN = {state.kernels}\n")
    (folder / "reference.py").write_text(toy + _REFERENCE + BROKEN_REFERENCE * state.reference)
    options = {"image_token": "<picture>" if state.option else "<a-photo>"}
    target = {
        "name": "toy",
        "engine": "port.py:Target",
        "model": "converted",
        "options": options | {"noise": 3.5 if state.noisy else 1, "weights": state.int8},
        "declare": ["int8"] * state.int8,
        "env": {"TOY_BACKEND": "new" if state.variable else "old"},
    }
    known = [{"case": "*birch", "reason": "Known."}] * state.known
    known += [{"case": "cedar", "status": "error", "reason": "Known."}] * state.known_crash
    project.configure(
        cases=["cases", "traffic.jsonl" if state.jsonl else "birch.json"],
        targets=[target],
        policy={"check": "top-k" if state.loose else "noise"},
        known_failures=known,
    )
    if state.models:
        other = {"model": "model-b", "cases": ["cases/apple.json"]}
        other["targets"] = [target | {"model": "model-b"}]
        project.configure(models=[{"model": "model"}, other])
    project.env["TOY_KERNEL"] = "new" if state.inherited else "old"
    return project


def _write_cases(project, state):
    turns = [{"prompt": "Describe the cedar."}, {"prompt": "And then its bark."}]
    project.case("cedar", requests=turns, asset=project.picture("cedar"), sequential=True)
    picture, prompt = project.picture("birch"), f"Describe the {'cursed ' * state.case}birch."
    if state.media:
        Image.open(picture).point(lambda value: value * 3 // 4).save(picture)
    project.write("birch.json", {"prompt": prompt, "asset": picture, "max_tokens": 12})
    content = [{"type": "image_url", "image_url": {"url": picture}}, f"{PRIVATE} {prompt}"]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 12}
    project.lines("traffic.jsonl", {"custom_id": "birch", "body": body})

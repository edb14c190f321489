"""The toy, with features that are on unless an option turns them off."""

import os
from dataclasses import replace
from pathlib import Path

from toy import Target

from mm_conformance.engines import SetupError, Switch

FEATURES = ("graphs", "caching", "chunks", "fusion", "overlap")


class Engine(Target):
    """The project's `fault.txt` is an expression that says when it drifts."""

    def __init__(self, setup):
        folder = Path(os.environ["TOY_PROJECT"])
        starts = folder / "starts.txt"
        with starts.open("a") as file:
            print(sorted(setup.options.items()), os.environ.get("CUDA_VISIBLE_DEVICES"), file=file)
        on = {name: setup.options.get(name, True) for name in FEATURES}
        if "needed" in (folder / "fault.txt").read_text() and "needed" not in setup.options:
            raise SetupError("it cannot start so")
        self._names = on | {"options": setup.options, "env": os.environ, "call": 0}
        self._names["start"] = len(starts.read_text().splitlines())
        self._fault = (folder / "fault.txt").read_text()
        super().__init__(replace(setup, options={}))
        self.info = replace(self.info, switches=tuple(Switch(n, False) for n in on if on[n]))

    def generate(self, queries):
        self._names["call"] += 1
        self._names |= {"batch": len(queries) > 1, "asked": repr(queries[0].messages)}
        options = {"fault": "drift"} if eval(self._fault, self._names) else {}
        self.setup = replace(self.setup, options=options)
        return super().generate(queries)

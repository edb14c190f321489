"""vLLM, in the worker's own process, with faults planted in it once it has loaded."""

import importlib
from dataclasses import replace

from mm_conformance.engines import Setup
from mm_conformance.engines.vllm.target import VllmEngine


class PlantedVllm(VllmEngine):
    """The option `plant` maps the name of each planting to its arguments."""

    def __init__(self, setup: Setup) -> None:
        options = dict(setup.options)
        plantings = options.pop("plant", {})
        super().__init__(replace(setup, options=options))
        self.info = replace(self.info, fixed=(*self.info.fixed, "plant"))
        (self.model,) = self.llm.apply_model(lambda model: model)
        for name, arguments in plantings.items():
            module, function = name.split(".")
            module = f"benchmarks.verdict.plantings.{module}"
            getattr(importlib.import_module(module), function)(self, *arguments)

"""vLLM on a host that is far slower than its card, or whose core is killed."""

import multiprocessing
import threading
import time

from mm_conformance.engines.vllm.target import VllmEngine


class Held(VllmEngine):
    def __init__(self, setup):
        super().__init__(setup)
        add = self.llm.llm_engine.add_request

        def slowly(*arguments, **named):
            time.sleep(3)
            return add(*arguments, **named)

        self.llm.llm_engine.add_request = slowly


class Unheld(Held):
    """As with a release that has no `enqueue`."""

    def _generate_together(self, prompts, parameters, settings):
        return self.llm.generate(prompts, parameters, **settings)


class Dying(VllmEngine):
    def _generate_together(self, prompts, parameters, settings):
        if len(prompts) > 1:
            for core in multiprocessing.active_children():
                threading.Timer(0.5, core.kill).start()
            for each in parameters:
                each.max_tokens, each.ignore_eos = 1500, True
        return super()._generate_together(prompts, parameters, settings)

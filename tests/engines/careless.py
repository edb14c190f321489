"""An adapter that needs no model, and makes the mistake that $MISTAKE names."""

import os
import time
import zlib
from dataclasses import replace

import numpy as np

from mm_conformance.engines import EngineInfo, Refusal, greedy_decode
from mm_conformance.protocol.engine import reject_unknown_options

MISTAKE = os.environ.get("MISTAKE")


class Engine:
    def __init__(self, setup):
        if MISTAKE != "any-option":
            reject_unknown_options(setup)
        device = setup.device if MISTAKE == "echo" else None
        self.info = EngineInfo(device or "cpu", "float16" if MISTAKE == "dtype" else "float32")
        self.calls = 0

    def generate(self, queries):
        answers = [self.answer(query) for query in queries]
        return {"reversed": answers[::-1], "first-only": answers[:1]}.get(MISTAKE, answers)

    def answer(self, query):
        if MISTAKE != "takes-all" and any(item.modality != "image" for item in query.media):
            raise Refusal("it takes only images")
        self.calls += MISTAKE == "leak"
        pixels = [] if MISTAKE == "blind" else [item.data.tobytes() for item in query.media]
        prompt = [zlib.crc32(repr(query.messages).encode())]
        random = np.random.default_rng([*prompt, *map(zlib.crc32, pixels), self.calls])
        if MISTAKE == "one-more":
            query = replace(query, max_tokens=query.max_tokens + 1)
        answer = greedy_decode(query, prompt, (), lambda _: 3 * random.normal(size=500))
        changes = {
            "logits": {"top_logprobs": answer.top_logprobs + 5},
            "no-stop": {"stop": None},
            "clock": {"first_token_seconds": time.time()},
        }
        return replace(answer, **changes.get(MISTAKE, {}))

"""Works out the least time to score a recording: `python -m benchmarks.speed.limit FILE`.

That is the time of the matrix products that are needed, at this CPU's best rate for one large
product. It prints, as JSON, both rates and the seconds for a cold cache and for changed answers.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from mm_conformance.protocol.reference import media_end
from mm_conformance.reference import products
from mm_conformance.settings.config import DEFAULT_MODEL


def best_rate(dtype: Any) -> float:
    """Return the most operations a second that either kernel reaches in one large product."""
    square, seconds = torch.randn(2048, 2048).to(dtype), []
    is_native = products.operand_dtype(dtype) == dtype
    for kernel in (products.linear, torch.nn.functional.linear)[: 1 + is_native] * 8:
        started = time.perf_counter()
        kernel(square, square)
        seconds.append(time.perf_counter() - started)
    return 2 * len(square) ** 3 / min(seconds)


def main(recording: Path) -> None:
    config = transformers.AutoConfig.from_pretrained(DEFAULT_MODEL)
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(config)
    vision, text = config.vision_config, config.text_config
    patches = (vision.image_size // vision.patch_size) ** 2
    exact, narrow = best_rate(torch.float32), best_rate(torch.bfloat16)

    def seconds(layers: Any, part: Any, rows: int, seen: float, more: int = 0) -> float:
        """Time `rows` tokens that each attend to `seen`, in the reference and in the twin."""
        linear = 2 * rows * sum(weight.numel() for weight in layers.parameters()) + 2 * more
        attention = 4 * rows * seen * part.hidden_size * part.num_hidden_layers
        return float((linear + 2 * attention) / exact + linear / narrow)

    lines = map(json.loads, recording.read_text("utf-8").splitlines())
    cases = {line["case"]: line["answers"] for line in lines if line["entry"] == "answers"}
    decoder, prefixes, answers = model.get_decoder().layers, 0.0, 0.0
    for case in cases.values():
        start = media_end(case[0]["prompt_ids"], [config.image_token_id])
        prefixes += seconds(model.model.vision_model.encoder, vision, patches, patches)
        prefixes += seconds(decoder, text, start, start / 2)
        for answer in case:
            rows = len(answer["prompt_ids"]) - start + len(answer["tokens"])
            head = model.lm_head.weight.numel() * (len(answer["tokens"]) + 1)
            answers += seconds(decoder, text, rows, start + rows / 2, head)
    rates = {"float32": exact, "bfloat16": narrow}
    print(json.dumps({**rates, "cold": prefixes + answers, "changed": answers}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

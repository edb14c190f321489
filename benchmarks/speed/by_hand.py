"""What a hand-written script does: `python by_hand.py transformers|vllm WORK`.

It prints the seconds since its start after each picture, as JSON.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

STARTED = time.monotonic()
ONE_TILE = {"size": {"longest_edge": 512}}


def chat(processor: Any, prompt: str) -> str:
    content = [{"type": "image"}, {"type": "text", "text": prompt}]
    turns = [{"role": "user", "content": content}]
    return str(processor.apply_chat_template(turns, add_generation_prompt=True))


def with_transformers(plan: dict[str, Any]) -> Callable[[Any], None]:
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(plan["model"])
    model = AutoModelForImageTextToText.from_pretrained(plan["model"], dtype=torch.float32)
    length = {"min_new_tokens": plan["tokens"], "max_new_tokens": plan["tokens"]}

    def answer(image: Any) -> None:
        for prompt in plan["prompts"]:
            text = chat(processor, prompt)
            inputs = processor(text=[text], images=[[image]], return_tensors="pt", **ONE_TILE)
            model.generate(**inputs, **length, do_sample=False)

    return answer


def with_vllm(plan: dict[str, Any]) -> Callable[[Any], None]:
    import vllm
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(plan["model"])
    llm = vllm.LLM(plan["model"], dtype="bfloat16", **plan["vllm_options"])
    sampling = vllm.SamplingParams(
        temperature=0, max_tokens=plan["tokens"], ignore_eos=True, logprobs=10
    )

    def answer(image: Any) -> None:
        media = {"multi_modal_data": {"image": image}, "mm_processor_kwargs": ONE_TILE}
        prompts = [{"prompt": chat(processor, prompt), **media} for prompt in plan["prompts"]]
        llm.generate(prompts, sampling, use_tqdm=False)

    return answer


def main(engine: str, work: Path) -> None:
    from PIL import Image

    plan = json.loads((work / "plan.json").read_text("utf-8"))
    answer = (with_vllm if engine == "vllm" else with_transformers)(plan)
    seconds = []
    for name in plan["pictures"]:
        answer(Image.open(work / "cases" / name).convert("RGB"))
        seconds.append(time.monotonic() - STARTED)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))

"""Quantised checkpoints from each format's own tools, and variants of them."""

import json
import shutil
import subprocess
from dataclasses import replace

from safetensors.torch import load, load_file, save_file

from testbed.components import interpreter
from testbed.families import building, catalogue
from testbed.quantised import gguf_writers, mlx_writers, writers

QUESTIONS = (
    "Explain how a bicycle works.",
    "Write a short poem about the sea.",
    "What should I cook tonight? I have eggs and rice.",
    "Summarise the story of Cinderella.",
    "Give three tips for learning a language.",
    "Write a SQL query that counts the orders of each customer.",
    "Why do leaves change colour in autumn?",
    "Describe a city on the Moon.",
)


NAMES = (*writers.WRITERS, *mlx_writers.WRITERS, *gguf_writers.WRITERS)


def write(source, folder, names):
    """Gives FOLDER/NAME/stored for each of these `NAMES`."""
    folder = folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    for stack, module in (("quantisers", writers), ("mlx", mlx_writers)):
        known = module.WRITERS | getattr(module, "OF_EXPERTS", {})
        if own := [name for name in names if name in known]:
            command = [interpreter(stack), module.__file__, source, folder, *own]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            assert not done.returncode, done.stderr[-3000:]
    gguf_writers.write(source, folder, [name for name in names if name in gguf_writers.WRITERS])


def with_experts(model_type, folder):
    """A miniature of a family with media, whose language model has experts."""
    family = (catalogue.NAMED | catalogue.OTHERS)[model_type]
    if model_type == "gemma4":
        experts = {
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 96,
        }
        family = replace(
            family, config=family.config | {f"text_config.{n}": v for n, v in experts.items()}
        )
    return building.build(model_type, family, folder)


def as_its_library_reads(stored):
    return load_file(stored.parent / "plain.safetensors")


def dequantised(source, stored, folder, scale=1):
    """A plain checkpoint of what the format's library reads, the layers' times `scale`."""
    plain = {
        name: weight.float() * (scale if ".layers." in name else 1)
        for name, weight in as_its_library_reads(stored).items()
    }
    return changed(source, folder, lambda tensors: tensors | plain)


def changed(source, folder, tensors=None, config=None):
    """A copy, with a function applied to its tensors or to its config.json."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    if tensors:
        file = folder / "model.safetensors"
        found = {name: t.contiguous() for name, t in tensors(load(file.read_bytes())).items()}
        save_file(found, file, {"format": "pt"})
    if config:
        settings = json.loads((folder / "config.json").read_text())
        config(settings)
        (folder / "config.json").write_text(json.dumps(settings))
    return folder


def write_cases(folder, tokens):
    folder.mkdir(parents=True, exist_ok=True)
    for number, prompt in enumerate(QUESTIONS):
        (folder / f"{number}.json").write_text(json.dumps({"prompt": prompt, "max_tokens": tokens}))
    return folder

"""Quantises a model with llama.cpp's converter and `llama-quantize`.

For each name it writes FOLDER/NAME/stored, with model.gguf and the source's config and tokenizer.
Beside that is plain.safetensors: the weights as `llama-quantize` turns them back into float32,
under the names and in the order that transformers' own reader of GGUF gives them.
"""

import shutil
import subprocess

from safetensors.torch import save_file

from testbed.components import interpreter, llama_cpp

WRITERS = {f"gguf-{kind.lower()}": kind for kind in ("Q4_K_M", "Q2_K", "Q3_K_M", "Q5_K_M", "Q8_0")}


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert not done.returncode, done.stderr[-3000:]


def convert(source, file):
    # The converter imports sentencepiece, which vLLM brings.
    script = llama_cpp() / "converter/convert_hf_to_gguf.py"
    _run(interpreter("vllm"), script, source, "--outtype", "f32", "--outfile", file)
    return file


def quantise(file, to, kind):
    _run(llama_cpp() / "bin/llama-quantize", "--allow-requantize", file, to, kind)
    return to


def with_config(source, file, folder):
    """Gives a folder with the GGUF file, and all of the source but its weights."""
    shutil.copytree(
        source, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True
    )
    shutil.move(file, folder / "model.gguf")
    return folder


def write(source, folder, names):
    from transformers import AutoConfig, AutoModelForCausalLM

    names = [name for name in names if not (folder / name / "plain.safetensors").exists()]
    whole = names and convert(source, folder / "whole.gguf")
    for name in names:
        file = quantise(whole, folder / "quantised.gguf", WRITERS[name])
        back = quantise(file, folder / "back.gguf", "F32")
        with_config(source, file, folder / name / "stored")
        config = AutoConfig.from_pretrained(source)
        model = AutoModelForCausalLM.from_pretrained(
            folder, gguf_file=back.name, config=config, dtype="float32"
        )
        weights = {n: weight.data for n, weight in model.named_parameters() if weight.dim() > 1}
        save_file(weights, folder / name / "plain.safetensors")
    for each in folder.glob("*.gguf"):
        each.unlink()

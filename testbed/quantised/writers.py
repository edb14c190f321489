"""Quantises a model with each format's own tools: `python writers.py MODEL FOLDER NAME...`.

It runs in the `quantisers` environment. For each name it writes FOLDER/NAME/stored, and beside it
plain.safetensors: the quantised weights as that format's library reads them back.
"""

import json
import os
import shutil
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoRoundConfig,
    AutoTokenizer,
)

GROUP = 64  # SmolLM2's width is no multiple of 128.
QUESTIONS = (
    "Why is the sky blue? Explain it to a child, in a few short sentences.",
    "Write a Python function that reverses a list, and say how long it takes to run.",
    "Name 12 cities in Europe, with their countries and the rivers that they lie on.",
    "Translate into French: the weather was cold, so we stayed at home and read.",
)


def loaded(source, **options):
    return AutoModelForCausalLM.from_pretrained(source, **{"dtype": torch.bfloat16, **options})


def calibration(source):
    tokenizer = AutoTokenizer.from_pretrained(source)
    chats = (
        [{"role": "user", "content": q}, {"role": "assistant", "content": q}] for q in QUESTIONS
    )
    return [dict(tokenizer.apply_chat_template(chat, return_tensors="pt")) for chat in chats]


def linear_layers(model):
    layers = model.model.named_modules(prefix="model")
    return {name: layer for name, layer in layers if isinstance(layer, torch.nn.Linear)}


def stored_tensors(folder):
    return {n: t for file in folder.glob("*.safetensors") for n, t in load_file(file).items()}


def save_by_hand(model, folder, changes, settings):
    """For the tools that quantise a layer on a CPU, but write no checkpoint there."""
    model.config.quantization_config = settings
    model.save_pretrained(folder)
    tensors = {n: t for n, t in (stored_tensors(folder) | changes).items() if t is not None}
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def llm_compressor(preset, source, folder, kv_cache=False):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    scheme, model = preset_name_to_scheme(preset, ["Linear"]), loaded(source)
    if scheme.weights.group_size == 128:
        scheme.weights.group_size = GROUP
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
    recipe = QuantizationModifier(
        config_groups={"all": scheme},
        ignore=["lm_head"],
        kv_cache_scheme=cache if kv_cache else None,
    )
    samples = [{name: ids[0].tolist() for name, ids in s.items()} for s in calibration(source)]
    inputs = scheme.input_activations
    is_calibrated = kv_cache or (inputs and inputs.dynamic is not True)
    data = {"dataset": Dataset.from_list(samples), "pipeline": "basic"} if is_calibrated else {}
    oneshot(model=model, recipe=recipe, processor=AutoTokenizer.from_pretrained(source), **data)
    names = list(linear_layers(model))
    model.save_pretrained(folder, save_compressed=True)
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    reader, tensors = (
        BaseCompressor.get_value_from_registry(settings["format"]),
        stored_tensors(folder),
    )

    def plain(layer):
        own = {n.removeprefix(f"{layer}."): t for n, t in tensors.items() if f"{layer}." in n}
        own = {n: t.float() if t.dtype == torch.bfloat16 else t for n, t in own.items()}
        return reader.decompress(own, scheme)["weight"]

    return {f"{name}.weight": plain(name) for name in names}


def block_fp8(source, folder):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    settings = FineGrainedFP8Config(weight_block_size=(GROUP, GROUP))
    model, owner, changes, plain = (
        loaded(source),
        SimpleNamespace(quantization_config=settings),
        {},
        {},
    )
    for layer, module in linear_layers(model).items():
        name = f"{layer}.weight"
        changes |= (parts := Fp8Quantize(owner).convert({name: module.weight}))
        plain[name] = Fp8Dequantize(owner)._dequantize_one(*parts.values(), torch.float32)
    save_by_hand(model, folder, changes, settings.to_dict())
    return plain


def awq(source, folder):
    """AutoAWQ's rounding and packing. Its search for scales does not run on transformers 5."""
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    model, changes, plain = loaded(source, dtype=torch.float16), {}, {}
    quantiser = SimpleNamespace(group_size=GROUP, zero_point=True, w_bit=4)
    for name, layer in linear_layers(model).items():
        layer.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(
            quantiser, layer.weight
        )
        packed = WQLinear_GEMM.from_linear(
            layer, 4, GROUP, scales=scales.T.contiguous(), zeros=zeros.T
        )
        changes |= {f"{name}.weight": None, **packed.state_dict(prefix=f"{name}.")}
        parts = packed.qweight, packed.qzeros, packed.scales.float()
        plain[f"{name}.weight"] = dequantize_gemm(*parts, 4, GROUP).T
    settings = {"bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}
    save_by_hand(model, folder, changes, {"quant_method": "awq", **settings})
    return plain


def gptq(source, folder, **options):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    settings = QuantizeConfig(group_size=GROUP, device="cpu", offload_to_disk=False, **options)
    model = GPTQModel.load(source, settings)
    model.quantize(calibration(source))
    model.save(str(folder))
    model, plain = GPTQModel.load(str(folder), device="cpu", backend=BACKEND.TORCH).model, {}
    for name, layer in model.named_modules():
        if hasattr(layer, "qweight"):
            layer.scales = stored_tensors(folder)[f"{name}.scales"].float()
            plain[f"{name}.weight"] = layer.dequantize_weight().T
    return plain


def bitsandbytes(source, folder, **options):
    from bitsandbytes import functional
    from transformers import BitsAndBytesConfig

    settings = BitsAndBytesConfig(bnb_4bit_compute_dtype=torch.bfloat16, **options)
    model, plain = loaded(source, quantization_config=settings, device_map="cpu"), {}
    model.save_pretrained(folder)
    for name, layer in linear_layers(model).items():
        weight = layer.weight
        if settings.load_in_8bit:
            plain[f"{name}.weight"] = functional.int8_vectorwise_dequant(weight.data, weight.SCB)
        else:
            weight.quant_state.dtype = torch.float32
            plain[f"{name}.weight"] = functional.dequantize_4bit(weight.data, weight.quant_state)
    return plain


def modelopt(preset, source, folder, kv_cache=False):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor

    model, settings = loaded(source), getattr(mtq, preset)
    shapes = {f"{name}.weight": layer.weight.shape for name, layer in linear_layers(model).items()}
    if kv_cache:
        settings = mtq.update_quant_cfg_with_kv_cache_quant(settings, mtq.FP8_KV_CFG["quant_cfg"])
    mtq.quantize(model, settings, lambda m: [m(**sample) for sample in calibration(source)])
    export_hf_checkpoint(model, export_dir=folder)
    tensors = stored_tensors(folder)

    def plain(name, shape):
        scale, unit = tensors[f"{name}_scale"], tensors.get(f"{name}_scale_2")
        if scale.dtype == torch.uint8:
            return MXFP8QTensor(shape, torch.float32, tensors[name]).dequantize(scale=scale)
        if unit is None:
            stored = FP8QTensor(shape, torch.float32, tensors[name])
            if scale.dim() == 4:
                return stored.dequantize(scale=scale[:, 0, :, 0], block_sizes={-1: 128, -2: 128})
            return stored.dequantize(scale=scale.reshape(-1, 1))
        stored = NVFP4QTensor(shape, torch.float32, tensors[name])
        return stored.dequantize(scale=scale, double_scale=unit, block_sizes={-1: 16})

    return {name: plain(name, shape) for name, shape in shapes.items()}


def auto_round(scheme, source, folder, packing="auto_round", **options):
    from auto_round import AutoRound

    tool = AutoRound(
        loaded(source),
        AutoTokenizer.from_pretrained(source),
        scheme=scheme,
        dataset=[4 * question for question in QUESTIONS],
        **{"iters": 0, "disable_opt_rtn": True, "device_map": "cpu"},
        **{"seqlen": 32, "nsamples": len(QUESTIONS), "batch_size": 1, **options},
    )
    Path(tool.quantize_and_save(f"{folder}.all", format=packing)[1]).rename(folder)
    backend = AutoRoundConfig(backend="torch")
    model = loaded(folder, dtype=torch.float32, device_map="cpu", quantization_config=backend)

    def plain(layer):
        if hasattr(layer, "dequant_weight_online"):
            return layer.dequant_weight_online()
        layer.scales = layer.scales.float()
        return layer(
            torch.eye(layer.infeatures if hasattr(layer, "infeatures") else layer.in_features)
        ).T

    # Its reader of AWQ's layout computes in float16, and its reader of FP8 in bfloat16.
    dtype = torch.float16 if packing.endswith("awq") else torch.float32
    dtype = torch.bfloat16 if scheme == "FP8_STATIC" else dtype
    names = linear_layers(loaded(source))
    return {f"{name}.weight": plain(model.get_submodule(name)).to(dtype) for name in names}


def quark(scheme, source, folder, kv_cache=None):
    from quark.torch import (
        LLMTemplate,
        ModelQuantizer,
        export_safetensors,
        import_model_from_safetensors,
    )

    tool = ModelQuantizer(LLMTemplate.get("llama").get_config(scheme, kv_cache_scheme=kv_cache))
    model = tool.quantize_model(loaded(source), [each["input_ids"] for each in calibration(source)])
    export_safetensors(tool.freeze(model), folder)
    model = import_model_from_safetensors(loaded(source), str(folder), device="cpu")
    layers = {name: model.get_submodule(name) for name in linear_layers(loaded(source))}
    return {f"{name}.weight": layer._get_qweight(layer.weight) for name, layer in layers.items()}


def renamed_mxfp8(source, folder):
    """ModelOpt's MXFP8 under the config and the names that MiniMax publishes it with."""
    plain = modelopt("MXFP8_DEFAULT_CFG", source, folder)
    tensors = stored_tensors(folder)
    changes = {n: None for n in tensors if n.endswith("_scale")}
    changes |= {f"{n}_inv": tensors[n] for n in changes} | {n: tensors[n] for n in plain}
    (folder / "hf_quant_config.json").unlink()
    save_by_hand(
        loaded(source), folder, changes, {"quant_method": "mxfp8", "weight_block_size": [1, 32]}
    )
    return plain


def deepseek_v4(source, folder):
    """DeepSeek-V4's layout, which has no public tool, as transformers reads it.

    The MLPs stand for its experts, in ModelOpt's MXFP4.
    """
    from modelopt.torch.quantization.qtensor import MXFP4QTensor
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    model, changes, plain = loaded(source), {}, {}
    for name, layer in linear_layers(model).items():
        if "mlp" in name:
            stored, scales = MXFP4QTensor.quantize(layer.weight, 32)
            numbers, scales = (
                stored._quantized_data.view(torch.int8),
                scales.view(len(layer.weight), -1),
            )
        else:
            blocks = layer.weight.float().unflatten(1, (-1, GROUP)).unflatten(0, (-1, GROUP))
            exponents = (blocks.abs().amax((1, 3), keepdim=True) / 448).log2().ceil()
            numbers = (blocks / exponents.exp2()).view_as(layer.weight).to(torch.float8_e4m3fn)
            scales = (exponents[:, 0, :, 0] + 127).byte()
        scales = scales.view(torch.float8_e8m0fnu)
        changes |= {f"{name}.weight": numbers, f"{name}.scale": scales}
        plain[f"{name}.weight"] = Fp8Dequantize(None)._dequantize_one(
            numbers, scales, torch.float32
        )
    settings = {"weight_block_size": [GROUP, GROUP], "scale_fmt": "ue8m0"}
    save_by_hand(model, folder, changes, {"quant_method": "fp8", **settings})
    return plain


def mxfp4(source, folder):
    """Of a gpt-oss. OpenAI's own quantiser needs a GPU, and ModelOpt's writes the same layout."""
    from modelopt.torch.quantization.qtensor import MXFP4QTensor

    model, changes, plain = loaded(source), {}, {}
    for name, weight in model.named_parameters():
        if weight.dim() == 3:
            stored, scales = MXFP4QTensor.quantize(weight.mT.contiguous(), 32)
            blocks = stored._quantized_data.unflatten(-1, (-1, 16))
            changes |= {name: None, f"{name}_blocks": blocks}
            changes[f"{name}_scales"] = scales.view(blocks.shape[:-1])
            plain[name] = stored.dequantize(torch.float32, scale=scales, block_sizes={-1: 32}).mT
    kept = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    save_by_hand(model, folder, changes, {"quant_method": "mxfp4", "modules_to_not_convert": kept})
    return plain


def experts_by_llm_compressor(source, folder):
    """It stores each expert's projections as linear layers."""
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model = AutoModelForImageTextToText.from_pretrained(source, dtype=torch.bfloat16)
    recipe = QuantizationModifier(targets="re:.*experts.*_proj$", scheme="FP8_DYNAMIC")
    oneshot(model=model, recipe=recipe, processor=AutoTokenizer.from_pretrained(source))
    model.save_pretrained(folder, save_compressed=True)
    return {}


def experts_by_modelopt(preset, source, folder):
    """It keeps Llama 4's stacks, and stores other models' experts one by one."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    model = AutoModelForImageTextToText.from_pretrained(source, dtype=torch.bfloat16)
    mtq.quantize(model, getattr(mtq, preset), lambda m: m(torch.arange(100, 164)[None]))
    mtq.disable_quantizer(model, "*audio*")  # No sound has calibrated it.
    export_hf_checkpoint(model, export_dir=folder)
    return {}


# These take a model with media and experts. Their tools read no weight back.
OF_EXPERTS = {
    "experts-ct-fp8": experts_by_llm_compressor,
    "experts-modelopt-fp8": partial(experts_by_modelopt, "FP8_DEFAULT_CFG"),
    "experts-modelopt-nvfp4": partial(experts_by_modelopt, "NVFP4_DEFAULT_CFG"),
}
WRITERS = {
    "ct-fp8": partial(llm_compressor, "FP8_DYNAMIC"),
    "ct-fp8-static-kv": partial(llm_compressor, "FP8", kv_cache=True),
    "ct-fp8-block": partial(llm_compressor, "FP8_BLOCK"),
    "ct-int8": partial(llm_compressor, "W8A8"),
    "ct-int8-weights": partial(llm_compressor, "W8A16"),
    "ct-int4": partial(llm_compressor, "W4A16"),
    "ct-int4-asymmetric": partial(llm_compressor, "W4A16_ASYM"),
    "ct-nvfp4-weights": partial(llm_compressor, "NVFP4A16"),
    "ct-nvfp4": partial(llm_compressor, "NVFP4"),
    "ct-mxfp4-weights": partial(llm_compressor, "MXFP4A16"),
    "ct-mxfp4": partial(llm_compressor, "MXFP4"),
    "block-fp8": block_fp8,
    "awq": awq,
    "gptq": partial(gptq, bits=4),
    "gptq-reordered": partial(gptq, bits=4, sym=False, desc_act=True, act_group_aware=False),
    "gptq-int8-v2": partial(gptq, bits=8, format="gptq_v2"),
    "bnb-nf4": partial(
        bitsandbytes, load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    ),
    "bnb-fp4": partial(bitsandbytes, load_in_4bit=True),
    "bnb-int8": partial(bitsandbytes, load_in_8bit=True),
    "modelopt-fp8-kv": partial(modelopt, "FP8_DEFAULT_CFG", kv_cache=True),
    "modelopt-fp8-rows": partial(modelopt, "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "modelopt-nvfp4-weights": partial(modelopt, "W4A16_NVFP4_CFG"),
    "modelopt-nvfp4": partial(modelopt, "NVFP4_DEFAULT_CFG"),
    "modelopt-fp8-blocks": partial(modelopt, "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
    "modelopt-mxfp8": partial(modelopt, "MXFP8_DEFAULT_CFG"),
    "mxfp8": renamed_mxfp8,
    "deepseek-v4": deepseek_v4,
    "mxfp4": mxfp4,
    "auto-round-int4": partial(auto_round, "W4A16", group_size=GROUP),
    "auto-round-int4-awq": partial(
        auto_round, "W4A16", packing="auto_round:auto_awq", group_size=GROUP, sym=False
    ),
    "auto-round-int3": partial(auto_round, "W3A16", group_size=GROUP),
    "auto-round-int2": partial(auto_round, "W2A16", group_size=GROUP, sym=False),
    "auto-round-fp8": partial(auto_round, "FP8_STATIC"),
    "auto-round-mxfp8": partial(auto_round, "MXFP8"),
    "auto-round-mxfp4": partial(auto_round, "MXFP4"),
    "auto-round-nvfp4": partial(auto_round, "NVFP4"),
    "quark-fp8-kv": partial(quark, "fp8", kv_cache="fp8"),
    "quark-fp8-rows": partial(quark, "ptpc_fp8"),
    "quark-int8": partial(quark, "int8"),
    "quark-int4": partial(quark, "int4_wo_64"),
    "quark-uint4": partial(quark, "uint4_wo_64"),
    "quark-mxfp4": partial(quark, "mxfp4"),
    "quark-nvfp4": partial(quark, "nvfp4"),
}


def main(source, folder, *names):
    torch.set_grad_enabled(False)
    os.environ["GPTQMODEL_CPU_WORKERS"] = "2"  # Its default for two cores is too few for itself.
    os.environ["GPTQMODEL_DISABLE_PACK_EXT"] = "1"  # Compiling that takes over a minute.
    for name in names:
        stored, plain = Path(folder, name, "stored"), Path(folder, name, "plain.safetensors")
        if plain.exists():
            continue
        shutil.rmtree(stored, ignore_errors=True)
        weights = (WRITERS | OF_EXPERTS)[name](source, stored)
        AutoProcessor.from_pretrained(source).save_pretrained(stored)
        save_file({key: weight.contiguous() for key, weight in weights.items()}, plain)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Faults inside one module of a real model, faults behind one setting, and healthy engines."""

from typing import Any

from benchmarks.verdict.catalogue import TEXT, TOWER, Fault
from benchmarks.verdict.media import HELD_OUT, TUNING, Half

_TRIGGERS = {"image": "image", "audio": "speech", "text": "text"}
_ENCODER, _DECODER, _LM = "model.encoder.layers", "model.decoder.layers", "model.layers"


def _inside(
    name: str, layer: str, within: str, planting: str, *arguments: Any, **more: Any
) -> Fault:
    """`within` is the module's name in its layer, as the engine spells it."""
    is_encoder = any(word in layer for word in ("vision", "encoder", "connector"))
    stage = "decode" if "decoding" in planting else "encoder" if is_encoder else "language-model"
    plant = {f"modules.{planting}": [f"{layer}.{within}".rstrip("."), *arguments]}
    return Fault(
        name, stage, _TRIGGERS[more.get("kind", "image")], plant, module=layer, cases=2, **more
    )


def _behind(name: str, stage: str, trigger: str, *settings: str, **more: Any) -> Fault:
    plant = {f"settings.{name.replace('-', '_')}": []}
    return Fault(name, stage, trigger, plant, settings=settings, cases=2, **more)


def _probed(name: str, **more: Any) -> Fault:
    """Healthy, and diagnosed since the tolerance fails it."""
    trigger = _TRIGGERS[more.get("kind", "image")]
    return Fault(name, "", trigger, {}, cases=1, tolerance=0.01, **more)


_VLLM = {"engine": "vllm"}
_WHISPER = {"kind": "audio", **_VLLM, "options": {"max_num_batched_tokens": 2048}}
_EAGER = {"options": {"attn_implementation": "eager"}}

# fmt: off
FAULTS: dict[Half, tuple[Fault, ...]] = {
    TUNING: (
        _inside("transposed", f"{TEXT}.14", "self_attn.o_proj", "transposed"),
        _inside("heads-swapped", f"{TOWER}.5", "self_attn.q_proj", "heads_swapped", 64),
        _inside("projector-scaled", "model.connector", "", "scaled", 0.7),
        _inside("norm-scaled", "model.text_model.norm", "", "scaled", 1.2),
        _inside("tail-lost", f"{_LM}.20", "mlp.down_proj", "tail_lost", 64, kind="text"),
        _inside("decode-kernel", f"{_LM}.9", "mlp", "scaled_in_decoding", 0.5, kind="text"),
        _inside("bias-lost", f"{_ENCODER}.2", "fc1", "bias_lost", kind="audio"),
        _inside("cross-scaled", f"{_DECODER}.1", "encoder_attn", "scaled", 0.7, kind="audio"),
        _inside("vllm-mlp-scaled", f"{TEXT}.7", "mlp", "scaled", 0.6, **_VLLM),
        _inside("vllm-values-scaled", f"{_LM}.12", "self_attn.qkv_proj", "columns_scaled",
                768, 960, 0.5, kind="text", **_VLLM),
        _inside("vllm-whisper", f"{_ENCODER}.1", "self_attn.out_proj", "tail_lost", 32, **_WHISPER),
        _behind("fused-attention", "language-model", "text", "attn_implementation", kind="text",
                cause="attention-scale", module=f"{_LM}.0"),
        _behind("chunks-restart", "language-model", "text", "enable_chunked_prefill",
                "max_num_batched_tokens", kind="text", **_VLLM,
                options={"max_num_batched_tokens": 16, "max_num_seqs": 2}),
        _probed("healthy-eager", **_EAGER),
        _probed("healthy-vllm", **_VLLM),
    ),
    HELD_OUT: (
        _inside("halves-swapped", f"{TEXT}.22", "mlp.up_proj", "heads_swapped", 768),
        _inside("patches-scaled", "model.vision_model.embeddings", "patch_embedding",
                "scaled", 0.8),
        _inside("tower-bias-lost", f"{TOWER}.9", "mlp.fc1", "bias_lost"),
        _inside("three-bits", f"{_LM}.3", "mlp.gate_proj", "rounded", 3, kind="text"),
        _inside("keys-transposed", f"{_DECODER}.2", "self_attn.k_proj", "transposed", kind="audio"),
        _inside("norm-gain", f"{_LM}.27", "input_layernorm", "scaled", 1.5, kind="text",
                dtype="float16"),
        _inside("head-tail-lost", "lm_head", "", "tail_lost", 64, kind="text"),
        _inside("slight-in-float32", f"{_LM}.17", "self_attn.v_proj", "scaled", 0.98, kind="text",
                dtype="float32"),
        _inside("vllm-tower", f"{TOWER}.3", "mlp.fc2", "tail_lost", 512, **_VLLM),
        _inside("vllm-decode", f"{_LM}.5", "self_attn", "scaled_in_decoding", 0.0, kind="text",
                **_VLLM),
        _inside("vllm-gate", f"{_LM}.25", "mlp.gate_up_proj", "columns_scaled", 0, 1536, 1.3,
                kind="text", dtype="float16", **_VLLM),
        _inside("vllm-cross", f"{_DECODER}.2", "encoder_attn", "scaled", 0.6, **_WHISPER),
        _behind("fast-activation", "language-model", "text", "FAST_ACTIVATION", kind="text",
                module=f"{_LM}.0", env={"FAST_ACTIVATION": "1", "UNRELATED": "1"}),
        _behind("prefix-without-media", "cache", "a-b-a", "enable_prefix_caching", **_VLLM,
                cause="previous-media", options={"block_size": 32}),
        _behind("stale-graph", "decode", "text", "enforce_eager", kind="text", **_VLLM,
                options={"enforce_eager": False}),
        _probed("healthy-eager-float16", kind="text", dtype="float16", **_EAGER),
        _probed("healthy-vllm-whisper", **_WHISPER),
        _probed("healthy-vllm-float32", kind="text", dtype="float32", **_VLLM),
    ),
}
# fmt: on

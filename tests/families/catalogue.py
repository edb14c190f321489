"""A miniature for each family, by its `model_type`."""

import base64
import json

import transformers as t

from tests.families import building
from tests.families.building import Family

_FEW_PIXELS = {"size": {"shortest_edge": 4 * 32 * 32, "longest_edge": 64 * 32 * 32}}
_FEW_IN_A_CLIP = {"size": {"shortest_edge": 4 * 32 * 32, "longest_edge": 128 * 32 * 32}}


def _qwen(patch=14, config=None, **more):
    parts = {"image_processor": _FEW_PIXELS, "video_processor": _FEW_IN_A_CLIP}
    processor = {name: settings | {"patch_size": patch} for name, settings in parts.items()}
    return Family(config or {}, processor | more.pop("processor", {}), **more)


def _square(edge):
    return {"size": {"height": edge, "width": edge}}


def _mrope(*sections, **more):
    return {"text_config.rope_parameters": {"mrope_section": list(sections), **more}}


def _voxtral_processor(_, __, ___, folder):
    """Mistral's own tokenizer, with a token for each byte."""
    specials = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
    specials += [f"<SPECIAL_{rank}>" for rank in range(5, 40)]
    named = {11: "<pad>", 17: "[SYSTEM_PROMPT]", 18: "[/SYSTEM_PROMPT]", 24: "[AUDIO]"}
    named |= {25: "[BEGIN_AUDIO]", 34: "[TRANSCRIBE]", 5: "[AVAILABLE_TOOLS]", 9: "[TOOL_CALLS]"}
    named |= {6: "[/AVAILABLE_TOOLS]", 7: "[TOOL_RESULTS]", 8: "[/TOOL_RESULTS]"}
    named |= {13: "[PREFIX]", 14: "[MIDDLE]", 15: "[SUFFIX]", 19: "[TOOL_CONTENT]"}
    spectrogram = {"num_mel_bins": 128, "hop_length": 160, "window_size": 400}
    sizes = {"default_vocab_size": 296, "num_vocab_tokens": 256, "default_num_special_tokens": 40}
    tekken = {
        "config": {"version": "v7", "pattern": r"\s*\S+|\s+", **sizes},
        "vocab": [
            {"rank": n, "token_bytes": base64.b64encode(bytes([n])).decode(), "token_str": None}
            for n in range(256)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": named.get(rank, text), "is_control": True}
            for rank, text in enumerate(specials)
        ],
        "audio": {
            **{"sampling_rate": 16000, "frame_rate": 12.5, "chunk_length_s": 30.0},
            "audio_encoding_config": spectrogram,
        },
    }
    source = folder.with_name(f"{folder.name}-tokenizer") / "tekken.json"
    source.parent.mkdir(parents=True)
    source.write_text(json.dumps(tekken))
    tokenizer = t.MistralCommonBackend(source)
    processor = t.VoxtralProcessor(t.WhisperFeatureExtractor(feature_size=128), tokenizer)
    return processor, {"audio": "[AUDIO]"}


_QWEN3_ROPE = _mrope(24, 20, 20, mrope_interleaved=True)
_HYBRID = {
    "text_config.layer_types": ["linear_attention", "full_attention"],
    "text_config.linear_num_key_heads": 2,
    "text_config.linear_num_value_heads": 2,
    **_mrope(6, 5, 5, mrope_interleaved=True),
}
_GLM = {
    "placeholders": {
        "image": "{image_start}{image}{image_end}",
        "video": "{video_start}{video}{video_end}",
    },
    "tokens": {
        "image_start": "<|begin_of_image|>",
        "image_end": "<|end_of_image|>",
        "video_start": "<|begin_of_video|>",
        "video_end": "<|end_of_video|>",
    },
}
_WINDOWS = {
    "text_config.layer_types": ["sliding_attention", "full_attention"],
    "text_config.sliding_window": 32,
}

NAMED = {
    "qwen2_5_omni": _qwen(
        config={f"thinker_config.{k}": v for k, v in _mrope(16, 24, 24).items()}
        | {"enable_audio_output": False},
        processor={"feature_extractor": {"feature_size": 128}},
        tokens={"audio_start": "<|audio_bos|>", "audio_end": "<|audio_eos|>"}
        | {"vision_start": "<|vision_bos|>", "vision_end": "<|vision_eos|>"}
        | {"audio": "<|AUDIO|>", "image": "<|IMAGE|>", "video": "<|VIDEO|>"},
        placeholders={"audio": "{audio_start}{audio}{audio_end}"},
    ),
    "voxtral": Family({"audio_config.intermediate_size": 1024}, make_processor=_voxtral_processor),
    "granite_speech": Family(
        {"has_lora_adapter": False, "encoder_config.dim_head": 128}, template="strings"
    ),
    "phi4_multimodal": Family(
        {f"audio_config.{name}": 256 for name in ("ext_pw_out_channel", "nemo_conv_channels")}
        | {"audio_config.depthwise_separable_out_channel": 256},
        {"image_processor": {"dynamic_hd": 2}},
    ),
    "paligemma": Family(processor={"image_processor": {"image_seq_length": 256}}, template=None),
    "florence2": Family(
        {"vision_config.depths": [1] * 4, "vision_config.embed_dim": [32, 64, 128, 256]},
        {"image_processor": {"image_seq_length": 50, **_square(224)}},
        template=None,
    ),
    "qwen2_5_vl": _qwen(config=_mrope(16, 24, 24)),
    "qwen3_vl": _qwen(16, _QWEN3_ROPE),
    "qwen3_vl_moe": _qwen(16, _QWEN3_ROPE),
    "qwen3_5": _qwen(16, _HYBRID),
    "gemma3": Family(
        _WINDOWS | {"mm_tokens_per_image": 49},
        {"image_seq_length": 49},
        placeholders={"image": "{boi}"},
    ),
    "gemma4": Family(
        _WINDOWS
        | {"vision_config.patch_size": 16, "audio_config.conv_kernel_size": 5}
        | {"text_config.use_bidirectional_attention": "vision"},
        {"image_processor": {"max_soft_tokens": 70}},
    ),
    "mistral3": Family(
        processor={
            "image_processor": {"patch_size": 14, "size": {"longest_edge": 224}},
            **{"patch_size": 14, "spatial_merge_size": 2},
        }
    ),
    "llama4": Family(
        {"vision_config.image_size": 112, "vision_config.intermediate_size": 1024}
        | {"vision_config.projector_input_dim": 256},
        {"image_processor": {"max_patches": 4, **_square(112)}},
        tokens={"image": "<|patch|>"},
    ),
    "glm4v": _qwen(config=_mrope(8, 12, 12, partial_rotary_factor=0.5), **_GLM),
    "llava_onevision": Family(
        {"vision_config.image_size": 112, "image_grid_pinpoints": [[112, 224], [224, 224]]},
        {
            "image_processor": {"image_grid_pinpoints": [[112, 224], [224, 224]], **_square(112)},
            "video_processor": _square(112),
            **{"num_image_tokens": 64, "vision_feature_select_strategy": "full"},
        },
    ),
}
"""Those that are judged against themselves."""

OTHERS = {}
"""With those, the image-text-to-text architectures whose one pass is held to `generate`."""

SEEING = [
    name
    for name in NAMED | OTHERS
    if name in t.models.auto.modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
]


def build(model_type, folder):
    return building.build(model_type, (NAMED | OTHERS)[model_type], folder)

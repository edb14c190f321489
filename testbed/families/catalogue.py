"""A miniature for each family, by its `model_type`."""

import base64
import json
from dataclasses import replace

import transformers as t

from testbed.families import building
from testbed.families.building import Family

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


def tekken_file(folder, pattern=r"\s*\S+|\s+", words=()):
    """Mistral's own tokenizer, with a token for each byte and each of `words`."""
    tokens = [bytes([n]) for n in range(256)] + [word.encode() for word in words]
    specials = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
    specials += [f"<SPECIAL_{rank}>" for rank in range(5, 40)]
    named = {11: "<pad>", 17: "[SYSTEM_PROMPT]", 18: "[/SYSTEM_PROMPT]", 24: "[AUDIO]"}
    named |= {25: "[BEGIN_AUDIO]", 34: "[TRANSCRIBE]", 5: "[AVAILABLE_TOOLS]", 9: "[TOOL_CALLS]"}
    named |= {6: "[/AVAILABLE_TOOLS]", 7: "[TOOL_RESULTS]", 8: "[/TOOL_RESULTS]"}
    named |= {13: "[PREFIX]", 14: "[MIDDLE]", 15: "[SUFFIX]", 19: "[TOOL_CONTENT]"}
    spectrogram = {"num_mel_bins": 128, "hop_length": 160, "window_size": 400}
    sizes = {"default_vocab_size": 40 + len(tokens), "num_vocab_tokens": len(tokens)}
    tekken = {
        "config": {"version": "v7", "pattern": pattern, "default_num_special_tokens": 40, **sizes},
        "vocab": [
            {"rank": n, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
            for n, token in enumerate(tokens)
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
    folder.mkdir(parents=True)
    (file := folder / "tekken.json").write_text(json.dumps(tekken))
    return file


def _voxtral_processor(_, __, ___, folder):
    tokenizer = t.MistralCommonBackend(tekken_file(folder.with_name(f"{folder.name}-tokenizer")))
    processor = t.VoxtralProcessor(t.WhisperFeatureExtractor(feature_size=128), tokenizer)
    return processor, {"audio": "[AUDIO]"}


_QWEN3_ROPE = _mrope(24, 20, 20, mrope_interleaved=True)
_HYBRID = {
    "text_config.layer_types": ["linear_attention", "full_attention"],
    "text_config.linear_num_key_heads": 2,
    "text_config.linear_num_value_heads": 2,
    **_mrope(6, 5, 5, mrope_interleaved=True),
}
_QWEN3_EXPERTS = {"text_config.norm_topk_prob": True, "text_config.moe_intermediate_size": 96}
_PADS = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
_NEWLINES = tuple("\n" * count for count in range(1, 5))
_GLM_ROPE = _mrope(8, 12, 12, partial_rotary_factor=0.5)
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
_TOWER = {"vision_config.image_size": 112, "vision_config.patch_size": 14}
_GRIDS = {"image_grid_pinpoints": [[112, 224], [224, 224]]}
_WINDOWS = {
    "text_config.layer_types": ["sliding_attention", "full_attention"],
    "text_config.sliding_window": 32,
}

NAMED = {
    "qwen2_5_omni": _qwen(
        config={f"thinker_config.{k}": v for k, v in _mrope(16, 24, 24).items()}
        | {"thinker_config.text_config.tie_word_embeddings": False}
        | {"enable_audio_output": False, "thinker_config.vision_start_token_id": "<|vision_bos|>"},
        processor={"feature_extractor": {"feature_size": 128}},
        tokens={"audio_start": "<|audio_bos|>", "audio_end": "<|audio_eos|>"}
        | {"vision_start": "<|vision_bos|>", "vision_end": "<|vision_eos|>"}
        | {"audio": "<|AUDIO|>", "image": "<|IMAGE|>", "video": "<|VIDEO|>"},
        placeholders={"audio": "{audio_start}{audio}{audio_end}"},
    ),
    "voxtral": Family({"audio_config.intermediate_size": 1024}, make_processor=_voxtral_processor),
    "granite_speech": Family(
        {"has_lora_adapter": False, "encoder_config.dim_head": 128}
        | {"text_config.max_position_embeddings": 4096},
        template="strings",
    ),
    "phi4_multimodal": Family(
        {f"audio_config.{name}": 256 for name in ("ext_pw_out_channel", "nemo_conv_channels")}
        | {"audio_config.depthwise_separable_out_channel": 256},
        {"image_processor": {"dynamic_hd": 2}},
    ),
    "paligemma": Family(
        processor={"image_processor": {"image_seq_length": 256}},
        tokens={"image": "<image>"},
        template=None,
        words=_NEWLINES,
    ),
    "florence2": Family(
        {"vision_config.depths": [1] * 4, "vision_config.embed_dim": [32, 64, 128, 256]},
        {"image_processor": {"image_seq_length": 50, **_square(224)}},
        template=None,
    ),
    "qwen2_5_vl": _qwen(config=_mrope(16, 24, 24)),
    "qwen3_vl": _qwen(16, _QWEN3_ROPE, tokens=_PADS),
    "qwen3_vl_moe": _qwen(16, _QWEN3_ROPE | _QWEN3_EXPERTS, tokens=_PADS),
    "qwen3_5": _qwen(16, _HYBRID, tokens=_PADS),
    "gemma3": Family(
        _WINDOWS | {"mm_tokens_per_image": 49},
        {"image_seq_length": 49},
        placeholders={"image": "{boi}"},
        words=_NEWLINES,
    ),
    "gemma4": Family(
        _WINDOWS
        | {"vision_config.patch_size": 16, "audio_config.conv_kernel_size": 5}
        | {"vision_config.default_output_length": 70, "text_config.pad_token_id": "<|endoftext|>"}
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
    "glm4v": _qwen(config=_GLM_ROPE | {"text_config.attention_bias": True}, **_GLM),
    "llava_onevision": Family(
        _TOWER | _GRIDS,
        {
            "image_processor": _GRIDS | _square(112),
            "video_processor": _square(112),
            **{"num_image_tokens": 64, "vision_feature_select_strategy": "full"},
        },
    ),
}
"""Those that are judged against themselves."""


def _llava(config=None, **more):
    cut = {"size": {"shortest_edge": 112}, "crop_size": {"height": 112, "width": 112}}
    counts = {"patch_size": 14, "num_additional_image_tokens": 1}
    counts["vision_feature_select_strategy"] = "default"
    return Family(_TOWER | more | (config or {}), {"image_processor": cut | more, **counts})


def _tiles(edge, patch, config=None, **processor):
    tower = {"vision_config.image_size": edge, "vision_config.patch_size": patch}
    return Family(tower | (config or {}), {"image_processor": _square(edge), **processor})


_IDEFICS = Family(
    {"vision_config.image_size": 512, "vision_config.patch_size": 64},
    {"image_processor": {"max_image_size": {"longest_edge": 512}}, "image_seq_len": 16},
)

OTHERS = {
    "aria": Family(
        {"vision_config.image_size": 490, "vision_config.patch_size": 14},
        {"image_processor": {"max_image_size": 490}},
    ),
    "aya_vision": replace(
        _tiles(112, 14, patch_size=28, img_size=112), tokens={"image": "<|IMG_PATCH|>"}
    ),
    "cohere2_vision": Family(),
    "deepseek_vl": Family({"vision_config.image_size": 384}),
    "ernie4_5_vl_moe": _qwen(
        config={"text_config.moe_num_experts": 8, "text_config.moe_k": 2},
        processor={"video_processor": {"draw_on_frames": False}},
    ),
    "exaone4_5": _qwen(),
    "glm46v": _qwen(config=_GLM_ROPE, **_GLM),
    "glm4v_moe": _qwen(config=_GLM_ROPE, **_GLM),
    "git": Family(),
    "got_ocr2": _tiles(1024, 16),
    "granite_docling": Family(),
    "idefics2": Family(),
    "idefics3": _IDEFICS,
    "internvl": _tiles(112, 14, image_seq_length=16),
    "janus": Family(),
    "kimi_k25": Family({"text_config.head_dim": 64}),
    "lfm2_vl": Family(),
    "lighton_ocr": Family(),
    "llava": _llava(),
    "llava_next": _llava(**_GRIDS),
    "llava_next_video": _llava(**_GRIDS),
    "mllama": _tiles(
        112,
        14,
        {
            "text_config.cross_attention_layers": [1],
            "vision_config.intermediate_layers_indices": [0],
            "vision_config.vision_output_dim": 512,
            "vision_config.num_global_layers": 1,
        },
    ),
    "minimax_m3_vl": Family(),
    "ovis2_5": Family(),
    "paddleocr_vl": _qwen(),
    "qwen2_vl": _qwen(config=_mrope(16, 24, 24)),
    "qwen3_5_moe": _qwen(16, _HYBRID),
    "smolvlm": _IDEFICS,
    "t5gemma2": Family(
        {"encoder.mm_tokens_per_image": 49},
        {"image_seq_length": 49},
        placeholders={"image": "{boi}"},
    ),
    "video_llama_3": _qwen(16),
    "video_llava": Family(),
    "vipllava": _llava({"vision_feature_layers": [-2, -1]}),
}
"""With those, the image-text-to-text architectures whose one pass is held to `generate`."""

SEEING = [
    name
    for name in NAMED | OTHERS
    if name in t.models.auto.modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
]


def build(model_type, folder):
    return building.build(model_type, (NAMED | OTHERS)[model_type], folder)

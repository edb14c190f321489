"""What the benchmark runs. Strengths are those of the real mistake, and were set before any run."""

from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks.verdict.media import (
    HELD_OUT,
    HELD_OUT_ON_OWN_MEDIA,
    TUNING,
    TUNING_ON_SCIKIT_IMAGE,
    Half,
)

MODELS = {
    "image": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "video": "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
    "audio": "openai/whisper-tiny",
    "text": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
Plantings = dict[str, list[Any]]


@dataclass(frozen=True)
class Fault:
    name: str
    stage: str
    trigger: str
    plant: Plantings
    cause: str | None = None
    """The hypothesis that describes it, if there is one."""
    kind: str = "image"
    dtype: str = "bfloat16"
    declare: tuple[str, ...] = ()
    model: str | None = None
    """In place of its kind's."""
    module: str | None = None
    """The first layer, or module outside the layers, that it makes compute wrongly."""
    settings: tuple[str, ...] = ()
    """Those without which it does not show."""
    engine: str = "transformers"
    options: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    cases: int = 8
    tolerance: float = 1.0


@dataclass(frozen=True)
class Healthy:
    name: str
    kind: str
    requests: int
    batch: int = 1
    dtype: str = "bfloat16"
    engine: str = "transformers"
    plant: Plantings = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    declare: tuple[str, ...] = ()
    threads: int | None = None
    fields: dict[str, Any] = field(default_factory=dict)
    """Set in every request."""
    model: str | None = None


def _fault(
    name: str, stage: str, trigger: str, planting: str, *arguments: Any, **more: Any
) -> Fault:
    return Fault(name, stage, trigger, {**more.pop("beneath", {}), planting: [*arguments]}, **more)


_LEFT_OUT = ("keep=vision_model", "keep=connector")
_INT8 = {"beneath": {"language.quantised": [8, None]}, "declare": ("int8", *_LEFT_OUT)}
_INT4 = {"beneath": {"language.quantised": [4, 32]}, "declare": ("int4", *_LEFT_OUT)}
_FP8 = {"beneath": {"harmless.fp8_cache": []}, "declare": ("fp8-kv",)}
_TF32 = {"beneath": {"harmless.tf32": []}, "declare": ("tf32",), "dtype": "float32"}
_IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_LM = "language-model"
TOWER, TEXT = "model.vision_model.encoder.layers", "model.text_model.layers"
_ROTARY = "model.text_model.rotary_emb"
_CLIP = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
# The other benchmarks hold these bundled media out. Here they are a part of the tuning half.
_TUNING_ON_OTHER_BUNDLED = replace(HELD_OUT, name=TUNING.name)
# Faults on the held-out media that have shaped the diagnosis, but no limit of the verdict.
_TUNING_ON_OWN_MEDIA = replace(HELD_OUT_ON_OWN_MEDIA, name=TUNING.name)

# fmt: off
FAULTS: dict[Half, tuple[Fault, ...]] = {
    TUNING: (
        _fault("red-blue-swapped", "media", "colourful", "media.bgr", cause="channels-swapped"),
        _fault("bilinear", "media", "fine-print", "media.resize_filter", "BILINEAR",
               cause="resize-filter"),
        _fault("imagenet-mean", "media", "image", "media.normalisation", *_IMAGENET,
               cause="normalisation"),
        _fault("alpha-to-black", "media", "alpha", "media.premultiplied", cause="alpha-dropped"),
        _fault("tile-order", "media", "large", "media.overview_first"),
        _fault("height-for-channels", "media", "thin", "media.height_for_channels"),
        _fault("frames-reversed", "media", "video", "media.frames_reversed",
               cause="frames-reordered", kind="video"),
        _fault("rate-ignored", "media", "sample-rate", "media.rate_ignored", cause="sample-rate",
               kind="audio"),
        _fault("start-doubled", "prompt", "image", "prompt.start_doubled",
               cause="start-token-doubled"),
        _fault("images-reversed", "prompt", "two-images", "prompt.images_reversed",
               cause="images-reordered"),
        _fault("final-norm-missing", "encoder", "image", "encoder.final_norm_missing",
               module="model.vision_model.post_layernorm"),
        _fault("quick-gelu", "encoder", "image", "encoder.quick_gelu", module=f"{TOWER}.0"),
        _fault("quick-gelu-whisper", "encoder", "speech", "encoder.quick_gelu", kind="audio",
               module="model.encoder.layers.0"),
        _fault("quick-gelu-under-int4", "encoder", "image", "encoder.quick_gelu",
               module=f"{TOWER}.0", **_INT4),
        _fault("rope-base", _LM, "image", "language.rope_base", 10000, cause="rope-base",
               module=_ROTARY),
        _fault("int8-undeclared", _LM, "image", "language.quantised", 8, None,
               cause="quantisation", module=f"{TEXT}.0"),
        _fault("position-offset-lost", "decode", "image", "decode.position_offset_lost",
               module=_ROTARY),
        _fault("stale-kv", "decode", "long-answer", "decode.stale_block_start", 16,
               module=f"{TEXT}.0"),
        _fault("padding-unmasked", "batch", "batch", "scheduling.padding_unmasked"),
        _fault("cached-by-size", "cache", "a-b-a", "scheduling.media_cached_by_size",
               cause="previous-media"),
        _fault("end-token-ignored", "output", "short-answer", "output.end_token_ignored"),
        _fault("ids-misreported", "output", "image", "output.ids_sorted_apart"),
        _fault("repetition-penalty", "output", "image", "output.repetition_penalty", 1.1),
    ),
    _TUNING_ON_OTHER_BUNDLED: (
        _fault("mirrored", "media", "image", "media.mirrored", cause="mirrored"),
        _fault("nearest", "media", "fine-print", "media.resize_filter", "NEAREST",
               cause="resize-filter"),
        _fault("not-normalised", "media", "image", "media.normalisation", [0.0] * 3, [1.0] * 3,
               cause="normalisation"),
        _fault("exif-ignored", "media", "exif", "media.exif_ignored", cause="exif-ignored"),
        _fault("centre-crop", "media", "image", "media.cropped", 0.875),
        _fault("tiling-off", "media", "large", "media.tiling_off"),
        _fault("tiles-rounded-down", "media", "tile-boundary", "media.tiles_rounded_down", 512),
        _fault("red-blue-under-int8", "media", "colourful", "media.bgr", cause="channels-swapped",
               **_INT8),
        _fault("keyframe-repeated", "media", "video", "media.keyframe_repeated",
               cause="frames-reordered", kind="video"),
        _fault("frames-mistimed", "media", "video", "media.frame_rate_assumed", 24.0, kind="video"),
        _fault("left-channel", "media", "stereo", "media.left_channel", cause="audio-channels",
               kind="audio"),
        _fault("sound-cut-short", "media", "speech-to-end", "media.last_chunk_lost", 0.5,
               kind="audio"),
        _fault("images-first", "prompt", "text-first", "prompt.images_first"),
        _fault("wrong-layer", "encoder", "image", "encoder.last_layer_skipped",
               module=f"{TOWER}.11"),
        _fault("windowed-attention", "encoder", "fine-print", "encoder.windowed_attention", 256,
               module=f"{TOWER}.0"),
        _fault("float16-overflow", "encoder", "image", "encoder.norm_in_half_precision",
               dtype="float16", module="model.vision_model"),
        _fault("image-positions-lost", _LM, "image", "language.image_positions_lost",
               module=_ROTARY),
        _fault("int4-undeclared", _LM, "image", "language.quantised", 4, 64, cause="quantisation",
               module=f"{TEXT}.0"),
        _fault("int4-mis-scaled", _LM, "image", "language.quantised", 4, 32, 7 / 8,
               declare=_INT4["declare"], module=f"{TEXT}.0"),
        _fault("padded-head-scale-under-fp8", _LM, "image", "language.attention_scale", 0.5**0.5,
               cause="attention-scale", module=f"{TEXT}.0", **_FP8),
        _fault("position-off-by-one", "decode", "image", "decode.position_shifted", 1,
               module=_ROTARY),
        _fault("cross-attention-lost", "decode", "speech", "decode.cross_attention_lost",
               kind="audio", module="model.decoder.layers.0"),
        _fault("features-leak", "batch", "batch", "scheduling.features_leak", 8),
        _fault("chunks-misaligned", "batch", "batch", "scheduling.features_restart_at_chunks", 128),
        _fault("prefix-without-media", "cache", "a-b-a", "scheduling.prefix_cached_without_media",
               cause="previous-media"),
        _fault("stops-at-comma", "output", "image", "output.stops_at", ","),
        _fault("temperature-under-tf32", "output", "image", "output.temperature", 0.7, **_TF32),
    ),
    TUNING_ON_SCIKIT_IMAGE: (
        _fault("clip-mean", "media", "image", "media.normalisation", *_CLIP, cause="normalisation"),
        _fault("grey", "media", "colourful", "media.grey"),
        _fault("saved-as-jpeg", "media", "image", "media.saved_as_jpeg", 75),
        _fault("letterboxed", "media", "large", "media.letterboxed"),
        _fault("upside-down-under-int4", "media", "image", "media.upside_down", cause="mirrored",
               **_INT4),
        _fault("limited-range", "media", "video", "media.limited_range", kind="video"),
        _fault("aliased", "media", "sample-rate", "media.samples_dropped", kind="audio"),
        _fault("gain-halved", "media", "speech", "media.gain", 0.5, kind="audio"),
        _fault("newline-added", "prompt", "image", "prompt.newline_added"),
        _fault("role-lost", "prompt", "text", "prompt.end_lost", 2, kind="text"),
        _fault("grid-transposed", "encoder", "image", "encoder.grid_transposed",
               module="model.vision_model.embeddings"),
        _fault("causal-tower", "encoder", "image", "encoder.causal", module=f"{TOWER}.0",
               settings=("attn_implementation",)),  # Only SDPA reads `is_causal`.
        _fault("shuffle-left-out", "encoder", "image", "encoder.shuffle_left_out",
               module="model.connector"),
        _fault("mean-kept-in-norms", "encoder", "speech", "encoder.mean_kept_in_norms",
               kind="audio", module="model.encoder.layers.0"),
        _fault("rope-interleaved", _LM, "text", "language.rope_interleaved", kind="text",
               cause="rope-layout", module="model.layers.0"),
        _fault("gelu-for-silu", _LM, "image", "language.gelu", cause="activation",
               module=f"{TEXT}.0"),
        _fault("norm-epsilon", _LM, "text", "language.norm_epsilon", 1e-6, kind="text",
               cause="norm-epsilon", dtype="float32", module="model.layers.0"),
        _fault("rope-scaled-under-int8", _LM, "image", "language.positions_scaled", 2,
               module=_ROTARY, **_INT8),
        _fault("fp8-kv-undeclared", _LM, "text", "harmless.fp8_cache", kind="text",
               module="model.layers.0"),
        _fault("window-slides", "decode", "long-answer", "decode.window", 64, module=f"{TEXT}.0"),
        _fault("position-stuck", "decode", "text", "decode.position_stuck", kind="text",
               dtype="float16", module="model.rotary_emb"),
        _fault("block-shared", "batch", "batch", "scheduling.block_shared", 16),
        _fault("media-one-behind", "cache", "a-b-a", "scheduling.media_one_behind",
               cause="previous-media"),
        _fault("one-token-short", "output", "text", "output.one_token_short", kind="text"),
        _fault("renormalised", "output", "image", "output.renormalised"),
        _fault("first-token-lost", "output", "speech", "output.first_token_lost", kind="audio"),
    ),
    _TUNING_ON_OWN_MEDIA: (
        _fault("row-padding-ignored", "media", "odd-width", "decoders.row_padding_ignored", 4),
        _fault("colour-matrix", "media", "video", "decoders.colour_matrix", kind="video"),
        _fault("frames-in-coding-order", "media", "three-frames", "decoders.coding_order",
               cause="frames-reordered", kind="video"),
        _fault("stereo-interleaved", "media", "stereo", "decoders.interleaved_as_mono",
               cause="audio-channels", kind="audio"),
        _fault("htk-mel-scale", "media", "speech", "decoders.htk_mel_scale", kind="audio"),
        _fault("system-turn-lost", "prompt", "text", "conventions.default_system_turn_lost",
               kind="text"),
        _fault("special-token-spelt-under-int8", "prompt", "image", "conventions.token_spelt_out",
               "<end_of_utterance>", **_INT8),
        _fault("patch-positions-rounded-down", "encoder", "image",
               "conventions.patch_positions_rounded_down", module="model.vision_model.embeddings"),
        _fault("layers-sorted-as-text-under-int4", "encoder", "image",
               "conventions.layers_sorted_as_text", module=f"{TOWER}.2", **_INT4),
        _fault("sinusoids-interleaved", "encoder", "speech", "conventions.sinusoids_interleaved",
               kind="audio", dtype="float32", module="model.encoder.embed_positions"),
        _fault("rope-table-interleaved", _LM, "text", "attention.rope_table_interleaved",
               cause="rope-layout", kind="text", module="model.rotary_emb"),
        _fault("rope-angles-in-bfloat16", _LM, "large", "attention.angles_in_model_dtype",
               module=_ROTARY),
        _fault("image-attends-both-ways", _LM, "image", "attention.image_attends_both_ways",
               module=f"{TEXT}.0"),
        _fault("scores-scaled-twice", _LM, "speech", "attention.scaled_twice",
               cause="attention-scale", kind="audio", module="model.decoder.layers.0"),
        _fault("own-key-unseen", "decode", "text", "attention.own_key_unseen", kind="text",
               dtype="float16", module="model.layers.0"),
        _fault("keys-cached-unrotated-under-fp8", "decode", "image",
               "attention.keys_cached_unrotated", module=f"{TEXT}.0", **_FP8),
        _fault("longest-rows-position", "batch", "batch", "sharing.longest_rows_position"),
        _fault("loudest-clips-floor", "batch", "sound-batch", "sharing.loudest_clips_floor",
               kind="audio"),
        _fault("clip-cached-by-first-frame", "cache", "clips-a-b-a",
               "sharing.clip_cached_by_first_frame", cause="previous-media", kind="video"),
        _fault("prefix-one-too-long", "cache", "shared-prefix", "sharing.prefix_one_too_long",
               kind="text"),
        _fault("logprobs-a-step-late", "output", "speech", "output.logprobs_a_step_late",
               kind="audio", dtype="float16"),
        _fault("trigrams-banned", "output", "long-answer", "output.ngrams_banned", 3),
    ),
    HELD_OUT_ON_OWN_MEDIA: (
        _fault("not-antialiased", "media", "fine-print", "preprocessing.not_antialiased",
               cause="resize-filter"),
        _fault("frames-normalised-twice", "media", "video", "preprocessing.frames_normalised_twice",
               cause="normalisation", kind="video"),
        _fault("spectrogram-padded", "media", "speech", "preprocessing.spectrogram_padded",
               kind="audio"),
        _fault("task-is-translation", "prompt", "speech", "preprocessing.task_is_translation",
               kind="audio"),
        _fault("longest-match", "prompt", "text", "preprocessing.longest_match", kind="text"),
        _fault("clip-as-pictures", "prompt", "video", "preprocessing.clip_as_pictures",
               kind="video"),
        _fault("same-padding", "encoder", "speech", "defaults.same_padding", kind="audio",
               module="model.encoder.conv2"),
        _fault("patch-kernel-transposed-under-int8", "encoder", "image",
               "defaults.patch_kernel_transposed", module="model.vision_model.embeddings", **_INT8),
        _fault("relu-in-decoder", _LM, "speech", "defaults.relu_in_decoder", cause="activation",
               kind="audio", module="model.decoder.layers.0"),
        _fault("scaled-by-hidden-size", _LM, "text", "defaults.scaled_by_hidden_size",
               cause="attention-scale", kind="text", module="model.layers.0"),
        _fault("soft-cap-left-on", _LM, "text", "kernels.soft_cap_left_on", 50, kind="text",
               dtype="float32", module="model.layers.0"),
        _fault("head-tied", _LM, "image", "defaults.head_tied", module="lm_head"),
        _fault("partitions-not-rescaled", "decode", "image", "kernels.partitions_not_rescaled", 64,
               module=f"{TEXT}.0"),
        _fault("cache-read-as-fnuz-under-fp8", "decode", "text", "kernels.cache_read_as_fnuz",
               kind="text", module="model.layers.0", **_FP8),
        _fault("batch-has-one-limit", "batch", "batch", "defaults.batch_has_one_limit"),
        _fault("sound-buffer-not-cleared", "cache", "shorter-sound",
               "preprocessing.sound_buffer_not_cleared", kind="audio"),
        _fault("zero-temperature-is-unset", "output", "text", "defaults.zero_temperature_is_unset",
               kind="text"),
        _fault("logprobs-in-bits", "output", "text", "defaults.logprobs_in_bits", kind="text"),
    ),
}

_EAGER = {"attn_implementation": "eager"}
_CHUNKED = {"max_num_batched_tokens": 96, "max_num_seqs": 2, "enable_prefix_caching": False}
_SPECULATING = {
    "speculative_config": {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 2}
}
_LONG = {"max_num_batched_tokens": 2048}
_SMALL_POOL = {"block_size": 32, "num_gpu_blocks_override": 16}
_SMALL_CHUNKS = {"block_size": 32, "max_num_batched_tokens": 24, "max_num_seqs": 6}


def _declaring(scheme: dict[str, Any]) -> dict[str, Any]:
    return {"plant" if name == "beneath" else name: value for name, value in scheme.items()}


HEALTHY: dict[Half, tuple[Healthy, ...]] = {
    TUNING: (
        Healthy("sdpa", "image", 30),
        Healthy("eager-batched", "image", 48, 4, options=_EAGER),
        Healthy("norms-folded", "image", 40, 4, plant={"harmless.norms_folded": []}),
        Healthy("int8", "image", 16, 4, **_declaring(_INT8)),
        Healthy("video", "video", 12),
        Healthy("whisper", "audio", 32, 4),
        Healthy("text-float16", "text", 48, 8, "float16"),
        Healthy("text-float32", "text", 48, 8, "float32"),
        Healthy("text-fp8-kv", "text", 32, 8, **_declaring(_FP8)),
        Healthy("vllm-prefix-caching", "image", 80, 4, engine="vllm"),
        Healthy("vllm-whisper", "audio", 40, 4, engine="vllm", options=_LONG),
        Healthy("vllm-text", "text", 80, 8, engine="vllm"),
    ),
    _TUNING_ON_OTHER_BUNDLED: (
        Healthy("eager", "image", 24, options=_EAGER),
        Healthy("neurons-permuted", "image", 40, 4, plant={"harmless.neurons_permuted": []}),
        Healthy("pillow-resizer", "image", 32, 4, plant={"harmless.pillow_resizer": []}),
        Healthy("float16", "image", 16, 4, "float16"),
        Healthy("int4", "image", 12, 4, **_declaring(_INT4)),
        Healthy("video-batched", "video", 16, 2),
        Healthy("whisper-float16-eager", "audio", 24, 4, "float16", options=_EAGER),
        Healthy("text-alone", "text", 24),
        Healthy("text-three-threads", "text", 64, 8, threads=3),
        Healthy("text-tf32", "text", 32, 8, **_declaring(_TF32)),
        Healthy("vllm-chunked", "image", 80, 4, engine="vllm", options=_CHUNKED),
        Healthy("vllm-float32", "image", 32, 4, "float32", "vllm"),
        Healthy("vllm-whisper-alone", "audio", 48, engine="vllm", options=_LONG),
        Healthy("vllm-text-float16", "text", 80, 8, "float16", "vllm"),
        Healthy("int4-redrawn", "image", 12, 4, **_declaring(_INT4)),
        Healthy("vllm-past-the-end", "image", 32, 8, engine="vllm",
                fields={"max_tokens": 128, "ignore_eos": True}),
    ),
    TUNING_ON_SCIKIT_IMAGE: (
        Healthy("sdpa-batches-of-8", "image", 32, 8),
        Healthy("eager-float16", "image", 16, 2, "float16", options=_EAGER),
        Healthy("float32", "image", 16, 4, "float32"),
        Healthy("values-rescaled", "image", 24, 4, plant={"harmless.values_rescaled": []}),
        Healthy("fp8-kv", "image", 16, 4, **_declaring(_FP8)),
        Healthy("video-eager", "video", 8, options=_EAGER),
        Healthy("whisper-alone", "audio", 24),
        Healthy("whisper-float32", "audio", 24, 8, "float32"),
        Healthy("text-wide-residual", "text", 48, 8, plant={"harmless.wide_residual": []}),
        Healthy("text-eager", "text", 48, 3, options=_EAGER),
        Healthy("text-int8", "text", 32, 8, plant=_INT8["beneath"], declare=("int8",)),
        Healthy("text-int4", "text", 24, 8, plant=_INT4["beneath"], declare=("int4",)),
        Healthy("vllm-batches-of-8", "image", 48, 8, engine="vllm"),
        Healthy("vllm-whisper-float16", "audio", 32, 4, "float16", "vllm", options=_LONG),
        Healthy("vllm-text-speculating", "text", 64, 4, engine="vllm", options=_SPECULATING),
        Healthy("vllm-text-float32", "text", 48, 16, "float32", "vllm"),
    ),
    HELD_OUT_ON_OWN_MEDIA: (
        Healthy("patches-by-product", "image", 24, 3, plant={"rewrites.patches_by_product": []}),
        Healthy("wide-head", "image", 24, 2, plant={"rewrites.wide_head": []}),
        Healthy("float16-int4-groups-of-64", "image", 12, 4, "float16",
                plant={"language.quantised": [4, 64]}, declare=_INT4["declare"]),
        Healthy("video-fused-gate", "video", 12, 3, plant={"rewrites.fused_gate": []}),
        Healthy("whisper-scale-shared", "audio", 30, 6, plant={"rewrites.scale_shared": []}),
        Healthy("whisper-value-bias-folded", "audio", 24, 2, "float16",
                plant={"rewrites.value_bias_folded": []}),
        Healthy("text-heads-permuted", "text", 40, 5, plant={"rewrites.heads_permuted": []}),
        Healthy("text-padding-counted", "text", 42, 7, plant={"rewrites.padding_counted": []}),
        Healthy("text-prefill-in-chunks", "text", 36, 2,
                plant={"rewrites.prefill_in_chunks": [16]}),
        Healthy("text-int8-fp8-kv", "text", 30, 6, plant=_INT8["beneath"] | _FP8["beneath"],
                declare=("int8", "fp8-kv")),
        Healthy("vllm-image-float16", "image", 36, 6, "float16", "vllm"),
        Healthy("vllm-whisper-float32", "audio", 30, 3, "float32", "vllm", options=_LONG),
        Healthy("vllm-text-small-pool", "text", 64, 16, engine="vllm", options=_SMALL_POOL),
        Healthy("vllm-text-small-chunks", "text", 48, 6, engine="vllm", options=_SMALL_CHUNKS),
    ),
}

SWEEPS: dict[str, tuple[Fault, ...]] = {
    planting: tuple(_fault(str(s), stage, trigger, planting, s) for s in strengths)
    for planting, stage, trigger, strengths in (
        ("language.rope_base", _LM, "image", (50000, 80000, 90000)),
        ("language.attention_scale", _LM, "image", (0.9, 0.95, 0.98)),
        ("encoder.features_scaled", "encoder", "image", (0.5, 0.8, 0.9)),
        ("output.temperature", "output", "image", (0.9, 0.95, 0.98)),
        ("media.resize_filter", "media", "fine-print", ("BICUBIC",)),
    )
}
# fmt: on

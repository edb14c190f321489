"""Tiny checkpoints of real architectures, with seeded random weights and SmolLM2's tokenizer.

Each builder writes one into `folder` and returns that folder. They load in transformers and in
vLLM. They prove the plumbing, and not the thresholds: their answers are noise.
"""

import json
import re
import shutil
import zlib
from pathlib import Path

from testbed.components import SMOLLM2

HIDDEN = 128
_PATCH = 14
_TILE = 112
_CLIP_STATISTICS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}


def qwen2_vl(folder):
    """Images, video and embeddings. An image takes at most 256 tokens."""
    import transformers as t

    names = ["vision_start", "vision_end", "image_pad", "video_pad"]
    tokenizer = smollm2_tokenizer([f"<|{name}|>" for name in names])
    start, end, image, video = (tokenizer.convert_tokens_to_ids(f"<|{n}|>") for n in names)
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [8, 12, 12]}
    config = t.Qwen2VLConfig(
        text_config=_language_model(tokenizer) | {"rope_parameters": rope},
        vision_config={"depth": 2, "embed_dim": 64, "num_heads": 2, "hidden_size": HIDDEN},
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image,
        video_token_id=video,
    )
    size = {"shortest_edge": 4 * 28 * 28, "longest_edge": 256 * 28 * 28}
    processor = t.Qwen2VLProcessor(
        image_processor=t.Qwen2VLImageProcessor(size=dict(size)),
        video_processor=t.Qwen2VLVideoProcessor(size=dict(size)),
        tokenizer=tokenizer,
        chat_template=chat_template(
            image="<|vision_start|><|image_pad|><|vision_end|>",
            video="<|vision_start|><|video_pad|><|vision_end|>",
        ),
    )
    return save(folder, t.Qwen2VLForConditionalGeneration(config), processor)


def llava(folder, tile=_TILE):
    """One tile an image. Some stacks take only LLaVA 1.5's own tile, which is 336 pixels."""
    import transformers as t

    tokenizer = smollm2_tokenizer(image_token="<image>")
    config = t.LlavaConfig(**_llava_config(tokenizer, tile))
    images = t.CLIPImageProcessor(**_clip_images(tile))
    processor = t.LlavaProcessor(images, tokenizer, **_llava_processing())
    return as_published(save(folder, t.LlavaForConditionalGeneration(config), processor))


def llava_next(folder, tile=_TILE):
    """Granite Vision's architecture: an overview, and up to four tiles."""
    import transformers as t

    tokenizer = smollm2_tokenizer(image_token="<image>")
    grids = {"image_grid_pinpoints": [[tile, 2 * tile], [2 * tile, tile], [2 * tile, 2 * tile]]}
    config = t.LlavaNextConfig(**_llava_config(tokenizer, tile), **grids)
    images = t.LlavaNextImageProcessor(**_clip_images(tile), **grids)
    processor = t.LlavaNextProcessor(images, tokenizer, **_llava_processing())
    model = t.LlavaNextForConditionalGeneration(config)
    return as_published(save(folder, model, processor))


def internvl(folder):
    """The class that transformers has, as in the checkpoints whose names end in -hf."""
    import transformers as t

    tokenizer = smollm2_tokenizer(
        start_image_token="<img>",
        end_image_token="</img>",
        context_image_token="<IMG_CONTEXT>",
        video_token="<video>",
    )
    tokens_a_tile = (_TILE // _PATCH // 2) ** 2
    sizes = {"image_size": [_TILE, _TILE], "patch_size": [_PATCH, _PATCH]}
    config = t.InternVLConfig(
        text_config=_language_model(tokenizer) | {"model_type": "qwen2"},
        vision_config=_vision_tower() | sizes | {"attention_bias": True},
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=tokens_a_tile,
        tie_word_embeddings=False,
    )
    size = {"height": _TILE, "width": _TILE}
    processor = t.InternVLProcessor(
        image_processor=t.GotOcr2ImageProcessor(size=size, crop_to_patches=True, max_patches=4),
        video_processor=t.InternVLVideoProcessor(size=size),
        tokenizer=tokenizer,
        image_seq_length=tokens_a_tile,
        chat_template=chat_template(image="<IMG_CONTEXT>\n", video="<video>\n"),
    )
    return save(folder, t.InternVLForConditionalGeneration(config), processor)


def qwen2_audio(folder, audio_token="<|AUDIO|>"):
    """A decoder-only audio model. With Ultravox's `audio_token` it takes Ultravox's prompts."""
    import transformers as t

    tokenizer = smollm2_tokenizer(
        audio_token=audio_token, audio_bos_token="<|audio_bos|>", audio_eos_token="<|audio_eos|>"
    )
    encoder = {"d_model": 64, "encoder_attention_heads": 2, "encoder_ffn_dim": 128}
    config = t.Qwen2AudioConfig(
        text_config=_language_model(tokenizer) | {"model_type": "qwen2"},
        audio_config=encoder | {"encoder_layers": 2},
        audio_token_index=tokenizer.audio_token_id,
    )
    processor = t.Qwen2AudioProcessor(
        feature_extractor=t.WhisperFeatureExtractor(feature_size=128, return_attention_mask=True),
        tokenizer=tokenizer,
        chat_template=chat_template(audio=f"<|audio_bos|>{audio_token}<|audio_eos|>\n"),
    )
    return save(folder, t.Qwen2AudioForConditionalGeneration(config), processor)


def llama(folder):
    """Text only."""
    return text_model(folder, "llama")


def text_model(folder, model_type, **settings):
    """Text only, of any architecture."""
    import transformers as t

    tokenizer = smollm2_tokenizer()
    config = t.AutoConfig.for_model(model_type, **_language_model(tokenizer) | settings)
    return save(folder, t.AutoModelForCausalLM.from_config(config), tokenizer)


def wide_llama(folder):
    """Text only, with two layers as wide as a 1B model's, for which cuBLAS picks real kernels."""
    import torch
    import transformers as t

    tokenizer = smollm2_tokenizer()
    widths = {"hidden_size": 2048, "intermediate_size": 8192}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 4}
    with torch.device("meta"):  # Every weight is seeded below.
        model = t.LlamaForCausalLM(t.LlamaConfig(**_language_model(tokenizer) | widths | heads))
    return save(folder, model.to_empty(device="cpu"), tokenizer)


def with_scaled_rope(folder, family, kind):
    """Text only. Its RoPE, `longrope` or `dynamic`, has other frequencies past 64 tokens."""
    import transformers as t

    tokenizer = smollm2_tokenizer()
    rope = {"rope_type": kind, "rope_theta": 10000.0, "factor": 8.0}
    lengths = {"max_position_embeddings": 64}
    if kind == "longrope":
        factors = {"short_factor": [1.05] * 32, "long_factor": [1.0 + n for n in range(32)]}
        lengths = {"max_position_embeddings": 512, "original_max_position_embeddings": 64}
        rope |= factors | {"original_max_position_embeddings": 64}
    settings = _language_model(tokenizer) | lengths | {"rope_parameters": rope}
    config = t.AutoConfig.for_model(family, **settings)
    return save(folder, t.AutoModelForCausalLM.from_config(config), tokenizer)


def gpt_oss(folder):
    """Text only, with experts that are stored transposed and attention that is never fused."""
    import transformers as t

    tokenizer = smollm2_tokenizer()
    experts = {"num_local_experts": 4, "num_experts_per_tok": 4, "intermediate_size": HIDDEN}
    config = t.GptOssConfig(**_language_model(tokenizer) | experts, head_dim=64)
    return save(folder, t.GptOssForCausalLM(config), tokenizer)


def smollm2_cut(folder, layers=2):
    """SmolLM2's first layers, with their real weights."""
    return with_fewer_layers(SMOLLM2, folder, layers)


def with_fewer_layers(source, folder, layers, tower_layers=None):
    """A copy of a real model with only the first layers of its language model, or its tower too."""
    import transformers as t

    config = t.AutoConfig.from_pretrained(source)
    config.get_text_config().num_hidden_layers = layers
    if tower_layers:
        config.vision_config.num_hidden_layers = tower_layers
    is_text = config.get_text_config() is config
    kind = t.AutoModelForCausalLM if is_text else t.AutoModelForImageTextToText
    kind.from_pretrained(source, config=config).save_pretrained(folder)
    t.AutoProcessor.from_pretrained(source).save_pretrained(folder)
    return Path(folder)


def llava_with_experts(folder, experts=16, active=2):
    """LLaVA's tower before Qwen3-MoE, whose every layer sends a token to `active` experts."""
    import transformers as t

    tokenizer = smollm2_tokenizer(image_token="<image>")
    settings = _llava_config(tokenizer, _TILE)
    settings["text_config"] |= {
        "model_type": "qwen3_moe",
        "num_experts": experts,
        "num_experts_per_tok": active,
        "moe_intermediate_size": HIDDEN // 2,
        "norm_topk_prob": True,
    }
    images = t.CLIPImageProcessor(**_clip_images(_TILE))
    processor = t.LlavaProcessor(images, tokenizer, **_llava_processing())
    return save(folder, t.LlavaForConditionalGeneration(t.LlavaConfig(**settings)), processor)


def qwen3_moe(folder, active=2, layers=4):
    """Text only. Every layer sends a token to `active` experts of 16."""
    import transformers as t

    tokenizer = smollm2_tokenizer()
    experts = {"num_experts": 16, "num_experts_per_tok": active, "moe_intermediate_size": 64}
    settings = _language_model(tokenizer) | experts | {"num_hidden_layers": layers}
    config = t.Qwen3MoeConfig(**settings, norm_topk_prob=True)
    return save(folder, t.Qwen3MoeForCausalLM(config), tokenizer)


def glm4_moe(folder):
    """Text only, routed as DeepSeek V3 is: 2 experts of 16, from 2 groups of 4, with a bias.

    It has a shared expert, and its first layer is dense.
    """
    import transformers as t

    tokenizer = smollm2_tokenizer()
    experts = {"n_routed_experts": 16, "num_experts_per_tok": 2, "n_group": 4, "topk_group": 2}
    settings = _language_model(tokenizer) | experts | {"num_hidden_layers": 4, "head_dim": 64}
    config = t.Glm4MoeConfig(**settings, moe_intermediate_size=64, routed_scaling_factor=1.8)
    return save(folder, t.Glm4MoeForCausalLM(config), tokenizer)


def lora(model, folder, layers, **settings):
    """A random adapter, as PEFT saves one. `layers` is a pattern for their names."""
    import peft
    import torch
    import transformers as t

    from mm_conformance.families.loading import auto_class

    base = auto_class(t.AutoConfig.from_pretrained(model)).from_pretrained(model)
    torch.manual_seed(0)
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=layers, **settings))
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(0, 0.2)
    adapted.save_pretrained(folder)
    return Path(folder)


def with_fault(source, folder, *, scale=None, config=None, processor=None):
    """A copy of a checkpoint folder with a planted fault.

    `scale` maps a part of a weight's name to a factor: {"multi_modal_projector": 1.1}.
    `config` and `processor` map a dotted key of config.json or processor_config.json to a value:
    {"text_config.rope_parameters.rope_theta": 1000}. A name that matches nothing is an error.
    """
    folder = Path(shutil.copytree(source, folder, dirs_exist_ok=True))
    for part, factor in (scale or {}).items():
        if not sum(_scale(file, part, factor) for file in folder.glob("*.safetensors")):
            raise KeyError(f"no weight's name holds {part!r}")
    for name, changes in (("config.json", config), ("processor_config.json", processor)):
        for key, value in (changes or {}).items():
            _replace_setting(folder / name, key, value)
    return folder


def _scale(file, part, factor):
    from safetensors.torch import load, save_file

    weights = load(file.read_bytes())
    scaled = {name: weight * factor for name, weight in weights.items() if part in name}
    save_file(weights | scaled, file, metadata={"format": "pt"})
    return len(scaled)


def _replace_setting(file, key, value):
    settings = section = json.loads(file.read_text())
    *parents, last = key.split(".")
    for parent in parents:
        section = section[parent]
    if section[last] == value:
        raise ValueError(f"{key} is {value!r} already")
    section[last] = value
    file.write_text(json.dumps(settings, indent=2))


def smollm2_tokenizer(tokens=(), **named_tokens):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2, extra_special_tokens=named_tokens)
    tokenizer.add_tokens([*tokens, *named_tokens.values()], special_tokens=True)
    return tokenizer


def chat_template(**placeholders):
    media = "".join(
        f"{{% elif part.type in ('{kind}', '{kind}_url') %}}{{{{ {json.dumps(text)} }}}}"
        for kind, text in placeholders.items()
    )
    return (
        "{% for message in messages %}<|im_start|>{{ message.role + '\\n' }}"
        "{% if message.content is string %}{{ message.content }}{% else %}"
        "{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}"
        + media
        + "{% endif %}{% endfor %}{% endif %}<|im_end|>{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n' }}{% endif %}"
    )


def _language_model(tokenizer):
    return {
        "vocab_size": -(-len(tokenizer) // 64) * 64,
        "hidden_size": HIDDEN,
        "intermediate_size": 2 * HIDDEN,
        "num_hidden_layers": 2,
        # Heads of 64 are a size that every attention kernel has.
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": False,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }


def _vision_tower():
    return {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
    }


def _llava_config(tokenizer, tile):
    clip = {"model_type": "clip_vision_model", "image_size": tile, "patch_size": _PATCH}
    return {
        "text_config": _language_model(tokenizer) | {"model_type": "llama"},
        "vision_config": _vision_tower() | clip,
        "image_token_index": tokenizer.image_token_id,
        "image_seq_length": (tile // _PATCH) ** 2,
    }


def _clip_images(tile):
    crop = {"height": tile, "width": tile}
    return {"size": {"shortest_edge": tile}, "crop_size": crop, **_CLIP_STATISTICS}


def _llava_processing():
    return {
        "patch_size": _PATCH,
        "vision_feature_select_strategy": "default",
        "num_additional_image_tokens": 1,
        "chat_template": chat_template(image="<image>\n"),
    }


def save(folder, model, processor):
    import torch

    with torch.no_grad():
        biases = [each for each in model.named_buffers() if each[0].endswith("correction_bias")]
        for name, weight in (*model.named_parameters(), *biases):
            weight.copy_(_random_weight(name, weight.shape))
        # A trained model does not answer with a placeholder, or with an id that has no token.
        tokenizer = getattr(processor, "tokenizer", processor)
        getattr(model, "thinker", model).get_output_embeddings().weight[tokenizer.vocab_size :] = 0
    # As in published checkpoints, so that loading in bfloat16 rounds no weight.
    model.to(torch.bfloat16).save_pretrained(folder)
    processor.save_pretrained(folder)
    return Path(folder)


def as_published(folder):
    """transformers 5 saves some weights in a way that it reads, and vLLM and FMS do not."""
    from safetensors.torch import load, save_file

    file, weights = folder / "model.safetensors", {}
    for name, weight in load(file.read_bytes()).items():
        is_fused = re.search(r"language_model.*mlp\.experts\.(gate_up|down)_proj$", name)
        name = re.sub(r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.", name)
        weights[name] = weight.mT.contiguous() if is_fused else weight
    save_file(weights, file, metadata={"format": "pt"})
    return folder


def _random_weight(name, shape):
    """Every layer keeps its input's scale, so that each has a say in the answer."""
    import torch

    noise = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    if len(shape) == 1:
        return 0.1 * noise + (0 if name.endswith("bias") else 1)
    if "embed_tokens" in name:
        return 0.5 * noise
    # Logits spread about as widely as a trained model's.
    gain = 3 if "lm_head" in name else 1
    inputs = shape[-1] if ".experts." in name else noise[0].numel()
    return gain * noise / inputs**0.5

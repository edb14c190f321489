"""Miniatures of the architectures that only these stacks need."""

import json
import shutil
from pathlib import Path

from testbed import miniatures
from testbed.miniatures import _language_model, chat_template, save, smollm2_tokenizer


def llama(folder):
    import transformers as t

    tokenizer = smollm2_tokenizer()
    model = t.LlamaForCausalLM(t.LlamaConfig(**_language_model(tokenizer)))
    return save(folder, model, _AsProcessor(tokenizer))


class _AsProcessor:
    def __init__(self, tokenizer):
        self.tokenizer, self.save_pretrained = tokenizer, tokenizer.save_pretrained


def granite_vision(folder):
    """SigLIP and Granite with heads of 64, which is the only LLaVA-NeXT that FMS has."""
    import transformers as t

    tokenizer, tile = smollm2_tokenizer(image_token="<image>"), 112
    grids = {"image_grid_pinpoints": [[tile, 2 * tile], [2 * tile, tile], [2 * tile, 2 * tile]]}
    multipliers = {"attention_multiplier": 0.1, "embedding_multiplier": 1.5, "logits_scaling": 1.1}
    # Without a `head_dim`, the Spyre plugin takes every size from Granite Vision 3.2.
    granite = {"model_type": "granite", "head_dim": 64}
    siglip = {"model_type": "siglip_vision_model", "image_size": tile, "patch_size": 14}
    config = t.LlavaNextConfig(
        text_config=_language_model(tokenizer) | multipliers | granite,
        vision_config=miniatures._vision_tower() | siglip,
        image_token_index=tokenizer.image_token_id,
        vision_feature_layer=[-3, -1],
        vision_feature_select_strategy="full",
        **grids,
    )
    processor = t.LlavaNextProcessor(
        t.LlavaNextImageProcessor(**miniatures._clip_images(tile), **grids),
        tokenizer,
        patch_size=14,
        vision_feature_select_strategy="full",
        chat_template=chat_template(image="<image>\n"),
    )
    model = t.LlavaNextForConditionalGeneration(config)
    return miniatures.as_published(save(folder, model, processor))


def mllama(folder):
    """Llama 3.2 Vision: the fourth layer attends to the image."""
    import transformers as t

    tokenizer, tile = smollm2_tokenizer(["<|image|>", "<|python_tag|>"]), 56
    layers = {"num_hidden_layers": 4, "cross_attention_layers": [3]}
    config = t.MllamaConfig(
        text_config=_language_model(tokenizer) | layers,
        vision_config={
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_hidden_layers": 2,
            "num_global_layers": 1,
            "attention_heads": 2,
            # QEfficient 1.23 takes the last layer, whichever is named here.
            "intermediate_layers_indices": [1],
            "vision_output_dim": 128,
            "image_size": tile,
        },
        image_token_index=tokenizer.convert_tokens_to_ids("<|image|>"),
    )
    images = t.MllamaImageProcessor(size={"height": tile, "width": tile})
    processor = t.MllamaProcessor(images, tokenizer, chat_template(image="<|image|>"))
    return save(folder, t.MllamaForConditionalGeneration(config), processor)


def internvl_chat(source, folder):
    """`miniatures.internvl` as a checkpoint with code of its own, as QEfficient needs it."""
    import transformers as t
    from safetensors.torch import save_file

    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    model = t.InternVLForConditionalGeneration.from_pretrained(source)
    parts = {
        "vision_model": model.model.vision_tower,
        "mlp1": model.model.multi_modal_projector,
        "language_model.model": model.model.language_model,
        "language_model.lm_head": model.lm_head,
    }
    weights = {f"{p}.{n}": w for p, part in parts.items() for n, w in part.state_dict().items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    shutil.copy(Path(__file__).with_name("internvl_chat.py"), folder)
    own = json.loads((Path(source) / "config.json").read_text())
    config = {
        "model_type": "internvl_chat",
        "architectures": ["InternVLChatModel"],
        "auto_map": {
            "AutoConfig": "internvl_chat.InternVLChatConfig",
            "AutoModelForCausalLM": "internvl_chat.InternVLChatModel",
        },
        "llm_config": own["text_config"] | {"architectures": ["Qwen2ForCausalLM"]},
        "vision_config": own["vision_config"],
        "image_token_id": own["image_token_id"],
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder

"""Builds a miniature from its makers' own code: `python own_code.py ultravox|internvl CODE FOLDER`.

It runs in the environment `remote-code`. CODE is the folder of the model's Python files.
"""

import importlib
import json
import shutil
import sys
import zlib
from pathlib import Path

import torch
import transformers as t
from safetensors.torch import save_file

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LANGUAGE = {
    **{"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 49216},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": False},
    **{"bos_token_id": 1, "eos_token_id": 2},
}


def ultravox(folder):
    """As published, its checkpoint holds the projector and names its two other models."""
    language = t.LlamaForCausalLM(t.LlamaConfig(**LANGUAGE))
    seeded(language).save_pretrained(text := folder.with_name("language"))
    settings = {"model_type": "ultravox", "architectures": ["UltravoxModel"], "hidden_size": 256}
    settings |= {"text_model_id": str(text), "audio_model_id": "openai/whisper-tiny"}
    settings["auto_map"] = {
        "AutoConfig": "ultravox_config.UltravoxConfig",
        "AutoModel": "ultravox_model.UltravoxModel",
        "AutoProcessor": "ultravox_processing.UltravoxProcessor",
    }
    model = built(folder, settings, "ultravox_model", "UltravoxModel")
    projector = seeded(model.multi_modal_projector).state_dict(prefix="multi_modal_projector.")
    return projector, []


def internvl(folder):
    vision = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    vision |= {"num_attention_heads": 2, "image_size": 112, "patch_size": 14, "qkv_bias": True}
    settings = {
        **{"model_type": "internvl_chat", "architectures": ["InternVLChatModel"]},
        "llm_config": LANGUAGE | {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"},
        "vision_config": vision | {"use_flash_attn": False, "qk_normalization": False},
        **{"template": "internvl2_5", "ps_version": "v2", "force_image_size": 112},
        **{"dynamic_image_size": True, "use_thumbnail": True, "max_dynamic_patch": 4},
        "auto_map": {
            "AutoConfig": "configuration_internvl_chat.InternVLChatConfig",
            "AutoModel": "modeling_internvl_chat.InternVLChatModel",
            "AutoModelForCausalLM": "modeling_internvl_chat.InternVLChatModel",
        },
    }
    model = built(folder, settings, "modeling_internvl_chat", "InternVLChatModel")
    return seeded(model).state_dict(), ["<img>", "</img>", "<IMG_CONTEXT>"]


def built(folder, settings, module, name):
    (folder / "config.json").write_text(json.dumps(settings | {"torch_dtype": "float32"}))
    sys.path.insert(0, str(folder.parent))
    kind = getattr(importlib.import_module(f"{folder.name}.{module}"), name)
    return kind(kind.config_class.from_pretrained(folder))


def seeded(model):
    for name, weight in model.named_parameters():
        random = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(weight.shape, generator=random)
        if weight.dim() == 1:
            weight.data = 0.1 * noise + (not name.endswith("bias"))
        else:
            gain = 3 if "lm_head" in name else 6 if "embed_tokens" in name else 1
            weight.data = gain * noise / noise[0].numel() ** 0.5
    return model.bfloat16()


if __name__ == "__main__":
    family, code, folder = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    folder.mkdir(parents=True)
    for file in code.glob("[!_]*.py"):
        shutil.copy(file, folder)
    weights, tokens = {"ultravox": ultravox, "internvl": internvl}[family](folder)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    tokenizer = t.AutoTokenizer.from_pretrained(SMOLLM2)
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.save_pretrained(folder)

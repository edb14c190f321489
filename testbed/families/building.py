"""Builds a miniature of an architecture from transformers' own defaults, made small."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import transformers as t
from transformers.models import auto

from mm_conformance.families.loading import auto_class
from testbed import miniatures

# With heads of 128, the families' own divisions of a head among three axes still hold.
_SMALL = {
    r"(.*_)?hidden_(size|dim)|d_model|embed_dim|.*(output|projection)_dims?|output_proj_dims": 256,
    r".*intermediate_size(_mlp)?|.*ffn_dim": 256,
    r"num_hidden_layers|depth|(en|de)coder_layers|num_(layers|blocks)": 2,
    r"num_(attention_|key_value_)?heads|(en|de)coder_attention_heads": 2,
    r"head_dim": 128,
    r"num_(local_)?experts|n_routed_experts": 8,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"deepstack_visual_indexes|fullatt_block_indexes": [1],
}


@dataclass(frozen=True)
class Family:
    """What differs from the defaults."""

    config: dict = field(default_factory=dict)
    """By dotted key. A token's id is given as its text."""
    processor: dict = field(default_factory=dict)
    """Its arguments. One for a part, such as `image_processor`, holds that part's."""
    tokens: dict = field(default_factory=dict)
    """By their names in the config, without `_token_id`."""
    placeholders: dict = field(default_factory=dict)
    """What the chat template writes for each modality. Names of tokens are filled in."""
    template: str | None = "lists"
    """`lists`, `strings` for one that takes nothing else and no system turn, or None."""
    words: tuple = ()
    """More tokens, which vLLM looks up by their text."""
    make_processor: Callable | None = None


_STRINGS = (
    "{% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('No system turn') }}{% endif %}"
    "{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\\n' }}"
)


def build(model_type, family, folder):
    config_class = t.CONFIG_MAPPING[model_type]
    given = _nested(family.config)
    default = config_class(**{n: {} for n, value in given.items() if isinstance(value, dict)})
    make_processor = family.make_processor or _processor
    processor, tokens = make_processor(model_type, family, _token_names(default), folder)
    ids = {k: v for k, v in family.config.items() if _token_name(k.rpartition(".")[2])}
    ids = {key: processor.tokenizer.convert_tokens_to_ids(text) for key, text in ids.items()}
    given = _nested(family.config | ids)
    config = config_class(**_merged(_small(default, processor.tokenizer, tokens), given))
    model = auto_class(config).from_config(config)
    miniatures.save(folder, model, processor)
    tower = getattr(config, "vision_config", config).model_type
    differs = tower == "siglip_vision_model" or model_type == "qwen3_vl_moe"
    return miniatures.as_published(folder) if differs else folder


def _processor(model_type, family, names, _):
    kind = auto.PROCESSOR_MAPPING[t.CONFIG_MAPPING[model_type]]
    sources = "".join(
        inspect.getsource(base)
        for base in kind.__mro__
        if base is not object and "models" in base.__module__
    )
    read = set(re.findall(r"tokenizer\.(\w+)_token(?:_id)?\b", sources)) - {
        "bos",
        "eos",
        "pad",
        "unk",
    }
    tokens = {
        name: f"<|{name}|>" for name in sorted(names | read) if not name.startswith("add_")
    } | family.tokens
    arguments = {
        name: value for name, value in family.processor.items() if not isinstance(value, dict)
    }
    mappings = {
        "image_processor": auto.IMAGE_PROCESSOR_MAPPING,
        "video_processor": auto.VIDEO_PROCESSOR_MAPPING,
        "feature_extractor": auto.FEATURE_EXTRACTOR_MAPPING,
        "audio_processor": auto.FEATURE_EXTRACTOR_MAPPING,
    }
    for part in mappings.keys() & inspect.signature(kind).parameters.keys():
        # One with experts may have only its dense sibling's.
        kinds = (t.CONFIG_MAPPING[name] for name in (model_type, model_type.removesuffix("_moe")))
        found = mappings[part][next(kind for kind in kinds if kind in mappings[part])]
        found = (found.get("torchvision") or found["pil"]) if isinstance(found, dict) else found
        arguments[part] = found(**family.processor.get(part, {}))

    def made(more):
        named = {f"{name}_token": text for name, text in tokens.items()}
        tokenizer = miniatures.smollm2_tokenizer([*more, *family.words], **named)
        return kind(tokenizer=tokenizer, **arguments)

    # Some have tokens of their own, which the tokenizer must know and the config must name.
    own = {
        n: text
        for n, text in vars(made([])).items()
        if n.endswith("_token") and isinstance(text, str)
    }
    tokens |= {n[:-6]: text for n, text in own.items() if n[:-6] not in read} | family.tokens
    processor = made([text for text in own.values() if text not in tokens.values()])
    if family.template == "strings":
        processor.tokenizer.chat_template, processor.chat_template = _STRINGS, None
    elif family.template is None:
        processor.tokenizer.chat_template = processor.chat_template = None
    else:
        usual = {
            m: getattr(processor, f"{m}_token", None) or tokens.get(m)
            for m in ("image", "video", "audio")
        }
        around = (
            "{vision_start}%s{vision_end}"
            if {"vision_start", "vision_end"} <= tokens.keys()
            else "%s"
        )
        usual = {
            m: str(text) if m == "audio" else around % text for m, text in usual.items() if text
        }
        slots = {m: text.format(**tokens) for m, text in (usual | family.placeholders).items()}
        processor.chat_template = miniatures.chat_template(**slots)
    return processor, tokens


def _parts(config):
    return {n: part for n, part in vars(config).items() if isinstance(part, t.PreTrainedConfig)}


def _token_name(key):
    found = re.fullmatch(r"([a-z]\w*)_token_(?:id|index)", key)
    return found and found[1]


def _token_names(config):
    own = {name for key in vars(config) if (name := _token_name(key))}
    own -= {"bos", "eos", "pad", "decoder_start", "forced_eos", "sep"}
    return own.union(*map(_token_names, _parts(config).values()))


def _small(config, tokenizer, tokens):
    layers, parts = getattr(config, "num_hidden_layers", None), _parts(config)
    settings = {
        name: _small(part, tokenizer, tokens) | {"model_type": part.model_type}
        for name, part in parts.items()
    }
    for key, value in config.to_dict().items():
        small = next((size for names, size in _SMALL.items() if re.fullmatch(names, key)), None)
        is_by_layer = isinstance(value, list | tuple) and len(value) == layers
        if key in parts or key in ("model_type", "per_layer_config") or key.startswith("_"):
            continue
        if name := _token_name(key):
            text = (
                tokens.get(name) or getattr(tokenizer, f"{name}_token", None) or tokenizer.bos_token
            )
            settings[key] = tokenizer.convert_tokens_to_ids(text)
        elif key.startswith("vocab_size") and (value or 0) > 1000:
            settings[key] = -(-len(tokenizer) // 64) * 64
        elif small and isinstance(value, int if isinstance(small, int) else list | tuple) and value:
            settings[key] = small
        elif key == "num_experts_per_tok" and value:
            settings[key] = min(value, 2)
        elif not is_by_layer:
            settings[key] = value
    return settings


def _nested(dotted):
    nested = {}
    for key, value in dotted.items():
        *parents, last = key.split(".")
        section = nested
        for parent in parents:
            section = section.setdefault(parent, {})
        section[last] = value
    return nested


def _merged(settings, changes):
    both = {
        n: _merged(settings[n], c)
        for n, c in changes.items()
        if isinstance(c, dict) and isinstance(settings.get(n), dict)
    }
    return settings | changes | both

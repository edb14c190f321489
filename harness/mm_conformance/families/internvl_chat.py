"""Supports InternVL checkpoints that use their own remote code.

That code comes with no processor, and its `forward` is written for training.
"""

import types
from typing import Any

import torch
import transformers

from mm_conformance.families.files import load_part
from mm_conformance.protocol.engine import Refusal, Setup

_START, _CONTEXT, _END = "<img>", "<IMG_CONTEXT>", "</img>"
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


def processor(setup: Setup, config: Any) -> "InternVlProcessor":
    return InternVlProcessor(load_part(transformers.AutoTokenizer, setup), config)


class InternVlProcessor:
    """A processor for InternVL's remote-code checkpoints, which ship with only a tokenizer.

    Images are cut into tiles as the model card describes, by the image processor that transformers
    has for InternVL's `-hf` checkpoints.
    """

    image_token = "<image>"

    def __init__(self, tokenizer: Any, config: Any) -> None:
        self.tokenizer, self.image_token_id = tokenizer, tokenizer.convert_tokens_to_ids(_CONTEXT)
        edge = config.force_image_size or config.vision_config.image_size
        patches = edge // config.vision_config.patch_size
        self._tokens_a_tile = int((patches * config.downsample_ratio) ** 2)
        # The model card scales with Pillow. In transformers 4, the class without a suffix does so.
        kind = getattr(transformers, "GotOcr2ImageProcessorPil", transformers.GotOcr2ImageProcessor)
        self.image_processor = kind(
            size={"height": edge, "width": edge},
            crop_to_patches=bool(config.dynamic_image_size),
            min_patches=config.min_dynamic_patch,
            max_patches=config.max_dynamic_patch,
            **_IMAGENET,
        )

    def __call__(self, text: list[str], images: Any = (), **options: Any) -> Any:
        limits = {
            f"{end}_patches": options.pop(name)
            for end in ("min", "max")
            if (name := f"{end}_dynamic_patch") in options
        }
        flat = [image for own in images for image in own]
        if sum(each.count(self.image_token) for each in text) != len(flat):
            raise Refusal(f"the prompt needs one {self.image_token} for each image")
        tiled = self.image_processor(flat, return_tensors="pt", **limits) if flat else {}
        counts = iter(tiled.get("num_patches", ()))

        def expanded(prompt: str) -> str:
            first, *rest = prompt.split(self.image_token)
            runs = (_CONTEXT * self._tokens_a_tile * int(next(counts)) for _ in rest)
            return first + "".join(_START + r + _END + t for r, t in zip(runs, rest, strict=True))

        known = options.keys() & {"padding", "add_special_tokens", "return_tensors"}
        inputs = self.tokenizer(
            list(map(expanded, text)), **{name: options[name] for name in known}
        )
        return {**inputs, "pixel_values": tiled["pixel_values"]} if flat else inputs


def adapt(model: Any, processor: InternVlProcessor) -> None:
    """Change a loaded InternVL model in place, so that it can be called like a transformers
    model."""
    model.img_context_token_id = processor.image_token_id
    # Some releases of the code build the projector in bfloat16, whatever is asked for.
    model.mlp1.to(model.vision_model.dtype)
    model.forward = types.MethodType(_forward, model)
    model.get_decoder = model.language_model.get_decoder
    for name in ("get_input_embeddings", "get_output_embeddings"):
        setattr(model, name, getattr(model.language_model, name))


def _forward(model: Any, input_ids: Any, pixel_values: Any = None, **more: Any) -> Any:
    """Run InternVL for inference: put the image features at the placeholders, and call the language
    model."""
    embeddings = model.get_input_embeddings()(input_ids)
    if pixel_values is not None:
        features = model.extract_feature(pixel_values).flatten(0, 1)
        embeddings[torch.eq(input_ids, model.img_context_token_id)] = features.to(embeddings)
    return model.language_model(inputs_embeds=embeddings, **more)

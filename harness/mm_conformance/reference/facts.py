"""What a reference tells the harness about its model and itself."""

from collections.abc import Iterator
from typing import Any

import transformers
from PIL import Image

from mm_conformance.families.loading import transformers_version
from mm_conformance.families.prompting import Prompter
from mm_conformance.protocol.engine import SetupError, versions_of
from mm_conformance.protocol.reference import ModelFacts
from mm_conformance.protocol.resizers import FIRST_WITH_LANCZOS


def model_facts(prompter: Prompter, vocabulary_size: int) -> ModelFacts:
    """Return the facts that the model's config and processor give, such as its modalities, end
    tokens and chat template.

    The facts on quantisation, experts and RoPE are left at their defaults.

    Raise `SetupError` if the model has no end token, since no answer's ending could be judged.
    """
    if not prompter.end_ids:
        raise SetupError(
            "the model names no token that ends an answer. Set `eos_token_id` in its "
            "generation_config.json."
        )
    tokenizer_end = prompter.tokenizer.eos_token_id
    image_processor = getattr(prompter.processor, "image_processor", None)
    size = dict(getattr(image_processor, "size", None) or {})
    edge = prompter.profile.tile_edge or size.get("height") or size.get("shortest_edge")
    return ModelFacts(
        modalities=prompter.modalities,
        vocabulary_size=vocabulary_size,
        end_ids=prompter.end_ids,
        optional_end_ids=() if tokenizer_end is None else (tokenizer_end,),
        placeholder_ids=tuple(prompter.placeholder_ids.values()),
        audio_rate=prompter.audio_rate,
        # Qwen's `shortest_edge` is an area.
        image_edge=edge if edge and edge <= 1024 else ModelFacts.image_edge,
        dated_template=prompter.dated_template,
        chat_template=prompter.chat_template,
        lanczos=_scaled_with(prompter, Image.Resampling.LANCZOS),
        bilinear=_scaled_with(prompter, Image.Resampling.BILINEAR),
    )


def _scaled_with(prompter: Prompter, resample: int) -> tuple[str, ...]:
    """Return which of `image` and `video` the processor resizes with the Pillow filter
    `resample`."""
    parts = {m: getattr(prompter.processor, f"{m}_processor", None) for m in ("image", "video")}
    return tuple(m for m, part in parts.items() if getattr(part, "resample", None) == resample)


def vocabulary(tokenizer: Any, size: int) -> list[str]:
    """Return the text of each token id below `size`.

    An id that the tokenizer lacks is shown as its number in angle brackets, such as `<50300>`.
    """
    # Decoded alone, a token would lose the space that it starts with.
    anchor = tokenizer.encode("a", add_special_tokens=False)[-1]
    pairs = [[anchor, token] for token in range(min(size, len(tokenizer)))]
    backend = getattr(tokenizer, "backend_tokenizer", None)
    decode = backend.decode_batch if backend else tokenizer.batch_decode
    skip = len(tokenizer.decode([anchor]))
    pieces = [text[skip:] for text in decode(pairs, skip_special_tokens=False)]
    return pieces + [f"<{token}>" for token in range(len(pieces), size)]


def version_warnings() -> Iterator[str]:
    """Yield a warning for each of transformers and torchvision that is too old to be trusted."""
    if transformers_version() < (5, 12):
        yield (
            f"The reference runs on transformers {transformers.__version__}, and versions before "
            "5.12 have known multimodal bugs. Upgrade it, or pass --reference-python."
        )
    torchvision = versions_of("torchvision").get("torchvision")
    if torchvision and tuple(map(int, torchvision.split(".")[:2])) < FIRST_WITH_LANCZOS:
        yield (
            f"The reference's torchvision {torchvision} has no Lanczos filter, so it may scale "
            "images otherwise than the model asks. Upgrade it to 0.27, or pass --reference-python."
        )

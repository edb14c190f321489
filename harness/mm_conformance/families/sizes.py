"""How long a model's context, windows and prompts are, told from its config and processor."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mm_conformance.families.cuts import refuse_cut_media
from mm_conformance.families.prompting import Prompter
from mm_conformance.protocol.engine import Setup
from mm_conformance.protocol.query import Media, Query
from mm_conformance.protocol.reference import Sizes, TooLongError

_ROPE_WINDOW = "original_max_position_embeddings"


def measure(setup: Setup, queries: Sequence[Query], sample: str) -> Sizes:
    prompter = Prompter(setup)
    config = prompter.text_config
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    slides = getattr(config, "use_sliding_window", True)
    names = ["attention_chunk_size", _ROPE_WINDOW, *["sliding_window"] * slides]
    windows = [rope.get(_ROPE_WINDOW), *(getattr(config, name, None) for name in names)]
    windows += [prompter.rope_scaling.switch] if prompter.rope_scaling else []
    return Sizes(
        len(prompter.tokenizer.encode(sample, add_special_tokens=False)),
        tuple(_length(prompter, query) for query in queries),
        prompter.context_length,
        tuple(window for window in windows if isinstance(window, int) and window > 0),
    )


def _length(prompter: Prompter, query: Query) -> int | str:
    query = replace(query, media=tuple(_as_long(item, prompter.audio_rate) for item in query.media))
    try:
        refuse_cut_media(prompter, query)
        inputs = prompter.encode([query])
    except TooLongError as error:
        return str(error).partition(", so ")[0]
    except Exception:  # It is reported with its case, and must not stop the others.
        return 0
    return int(inputs["decoder_input_ids" if prompter.transcribes else "input_ids"].shape[1])


def _as_long(item: Media, rate: int | None) -> Media:
    """Audio at the model's rate. Only its length counts here."""
    if item.modality != "audio" or not rate:
        return item
    length = round(item.data.shape[1] * rate / item.rate)
    return replace(item, data=np.resize(item.data[0], (1, length)), rate=rate)

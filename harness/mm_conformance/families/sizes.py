"""Measures a model's context, attention windows and prompts in tokens, without loading weights."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mm_conformance.families.cuts import refuse_cut_media
from mm_conformance.families.prompting import Prompter
from mm_conformance.protocol.engine import Setup
from mm_conformance.protocol.query import Media, Query
from mm_conformance.protocol.reference import Sizes, TooLongError, media_end

_ROPE_WINDOW = "original_max_position_embeddings"


def measure(setup: Setup, queries: Sequence[Query], sample: str) -> Sizes:
    """Return the token counts of the `sample` text and of each query's prompt, with the model's
    context length and the lengths past which its attention or positions work differently.

    In place of a prompt's count there is 0 if the query cannot be encoded, or a message if the
    processor would cut off the query's media.
    """
    prompter = Prompter(setup)
    config = prompter.text_config
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    names = ["attention_chunk_size", _ROPE_WINDOW]
    if getattr(config, "use_sliding_window", True):
        names.append("sliding_window")
    windows = [rope.get(_ROPE_WINDOW), *(getattr(config, name, None) for name in names)]
    windows += [prompter.rope_scaling.switch] if prompter.rope_scaling else []
    prompts = [_prompt_ids(prompter, query) for query in queries]
    placeholders = set(prompter.placeholder_ids.values())
    return Sizes(
        len(prompter.tokenizer.encode(sample, add_special_tokens=False)),
        tuple(ids if isinstance(ids, str) else len(ids) for ids in prompts),
        prompter.context_length,
        tuple(window for window in windows if isinstance(window, int) and window > 0),
        tuple(0 if isinstance(ids, str) else media_end(ids, placeholders) for ids in prompts),
        prompter.modalities,
    )


def _prompt_ids(prompter: Prompter, query: Query) -> list[int] | str:
    """Return the token ids of the query's prompt, or none if the query cannot be encoded.

    If the processor would cut off the query's media, return a message that says so instead.
    """
    query = replace(
        query, media=tuple(_with_same_duration(item, prompter.audio_rate) for item in query.media)
    )
    try:
        refuse_cut_media(prompter, query)
        inputs = prompter.encode([query])
    except TooLongError as error:
        return str(error).partition(", so ")[0]
    except Exception:  # The error is reported when its case runs, and must not stop other cases.
        return []
    return list(inputs["decoder_input_ids" if prompter.transcribes else "input_ids"][0].tolist())


def _with_same_duration(item: Media, rate: int | None) -> Media:
    """Return a stand-in for a sound, with the same duration at the sampling rate `rate`.

    The samples are not truly resampled, since only their number matters here. Images and videos are
    returned unchanged.
    """
    if item.modality != "audio" or not rate:
        return item
    length = round(item.data.shape[1] * rate / item.rate)
    return replace(item, data=np.resize(item.data[0], (1, length)), rate=rate)

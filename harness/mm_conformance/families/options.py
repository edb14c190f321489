"""Handles those of a case's `processor_options` that need more than passing to the processor."""

from typing import Any

from mm_conformance.inputs.limits import EDGE_OPTION
from mm_conformance.protocol.query import Query
from mm_conformance.protocol.reference import UnfitError

SOUND_IN_VIDEO = "use_audio_in_video"


def language_and_task(query: Query, tokenizer: Any) -> dict[str, str]:
    """Return the `language` code and the `task` for a Whisper prompt, by default English and
    `transcribe`. Raise `UnfitError` if the query asks for a value that the model has no token for.
    """
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    language = str(query.processor_options.get("language", "en")).lower()
    chosen = {
        "language": TO_LANGUAGE_CODE.get(language, language),
        "task": query.processor_options.get("task", "transcribe"),
    }
    for name in chosen.keys() & query.processor_options.keys():
        if len(tokenizer.encode(f"<|{chosen[name]}|>", add_special_tokens=False)) != 1:
            raise UnfitError(
                f"processor_options: the model knows no {name} {chosen[name]!r}. "
                "Give a language such as `fr`, and `transcribe` or `translate`."
            )
    return chosen


def has_sound_in_video(query: Query) -> bool:
    """Return whether the query has videos and sets `use_audio_in_video`.

    That option says that the query's sounds are its videos' sound tracks. So raise `UnfitError` if
    the videos and sounds then differ in number.
    """
    clips, sounds = query.media_of("video"), query.media_of("audio")
    if not query.processor_options.get(SOUND_IN_VIDEO) or not clips:
        return False
    if len(clips) != len(sounds):
        raise UnfitError(
            f"processor_options: {SOUND_IN_VIDEO} needs audio for each video. "
            'Give each file a second time, with "track": "audio".'
        )
    return True


def refuse_long_edges(options: dict[str, Any], image_processor: Any) -> None:
    """Raise `UnfitError` if `shortest_edge` or `longest_edge` in the `size` option is over the
    harness's limit of `EDGE_OPTION` pixels.

    Qwen's processors are exempt, since they read both as areas.
    """
    size = options.get("size")
    if isinstance(size, dict) and image_processor and not hasattr(image_processor, "merge_size"):
        for name in ("shortest_edge", "longest_edge"):
            if isinstance(size.get(name), int | float) and size[name] > EDGE_OPTION:
                raise UnfitError(
                    f"processor_options: this model takes {name} for a length, and it is over the "
                    f"limit of {EDGE_OPTION}. Lower it."
                )

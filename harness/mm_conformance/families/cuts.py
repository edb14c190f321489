"""Detects audio or video whose end a model's processor would cut off.

Processors name their limits in many ways, and some split long media instead. So this module changes
the end of each sound and video, and checks whether the model's inputs change.
"""

import bisect
from dataclasses import replace
from typing import Any

import numpy as np

from mm_conformance.families.prompting import Prompter
from mm_conformance.protocol.query import Media, Query
from mm_conformance.protocol.reference import TooLongError

# Audio is tested in steps of a tenth of a second. A finer test would raise false alarms, since
# framing drops a few milliseconds of any sound, and some models also pool frames.
_STEPS_A_SECOND = 10


def refuse_cut_media(prompter: Prompter, query: Query) -> None:
    """Raise `TooLongError` if the processor would drop the end of a sound or video in the query.

    The query's audio must already be at the model's sampling rate.
    """
    whole = prompter.encode([query])
    for index, item in enumerate(query.media):
        if item.modality == "image":
            continue

        def is_unseen(start: int, index: int = index, item: Media = item) -> bool:
            media = (*query.media[:index], _changed_from(item, start), *query.media[index + 1 :])
            return _equal(whole, prompter.encode([replace(query, media=media)]))

        is_sound = item.modality == "audio"
        length = item.data.shape[1] if is_sound else len(item.data)
        step = int(item.rate) // _STEPS_A_SECOND if is_sound else 1
        if length > step and is_unseen(length - step):
            seen = bisect.bisect_left(range(0, length, step), True, key=is_unseen) * step
            raise TooLongError(
                f"the model's processor takes only the first {seen / item.rate:.0f} seconds of "
                f"this audio of {length / item.rate:.1f}, so no side would hear its end. "
                "Cut it shorter, or split it into requests."
                if is_sound
                else f"the model's processor takes only the first {seen} of these {length} "
                "frames, so no side would see the end. Lower `num_frames`."
            )


def _changed_from(item: Media, start: int) -> Media:
    """Return a copy of a sound or video whose content differs from sample or frame `start` on."""
    data = item.data.copy()
    if item.modality == "audio":
        data[:, start:] = np.random.default_rng(0).uniform(-1, 1, data[:, start:].shape)
    else:
        data[start:] ^= 0x80
    return replace(item, data=data)


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, dict):
        return all(_equal(value, other.get(name)) for name, value in one.items())
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_equal, one, other))
    return not hasattr(one, "shape") or np.array_equal(one, other)

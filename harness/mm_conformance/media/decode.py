"""Decodes a file of any supported kind, which is told from its content and not from its name."""

from dataclasses import replace

import numpy as np

from mm_conformance.media import images
from mm_conformance.media.audio import decode_audio
from mm_conformance.media.formats import MediaError, open_container, reject_impostors
from mm_conformance.media.video import decode_animation, decode_video, moving_stream
from mm_conformance.protocol.query import Media


def decode(content: bytes, num_frames: int | None = None, *, sound_track: bool = False) -> Media:
    """Decode a file's content as an image, a video or audio, or raise a `MediaError`.

    An animated GIF, PNG or WebP counts as a video. `num_frames` is the number of frames to sample
    from a video, and None means up to 8. With `sound_track`, a video gives its sound instead of its
    frames, and a file that has no sound is an error.
    """
    reject_impostors(content)
    if sound_track and not has_sound(content):
        raise MediaError("it has no audio track. Remove `track`, or give a file with audio.")
    if (image := images.open_image(content)) is not None:
        if images.is_animation(image):
            return decode_animation(image, num_frames)
        return images.decode_image(image)
    with open_container(content) as container:
        moving = None if sound_track else moving_stream(container)
        stream = moving or next(iter(container.streams.audio), None)
        if stream is None or stream.codec_context is None:
            raise MediaError("it holds no picture or audio that can be decoded. Convert it.")
    return decode_video(content, num_frames) if moving else decode_audio(content)


def has_sound(content: bytes) -> bool:
    if images.open_image(content) is not None:
        return False
    with open_container(content) as container:
        return bool(container.streams.audio)


def resized(media: Media, factor: float) -> Media:
    """Return an image or a video with its width and height scaled by `factor`.

    Audio is unchanged.
    """
    if media.modality == "image":
        return replace(media, data=images.resize(media.data, factor))
    if media.modality == "video":
        return replace(media, data=np.stack([images.resize(f, factor) for f in media.data]))
    return media

"""Any file's content to media, whatever its name says."""

from dataclasses import replace

import numpy as np

from mm_conformance.media import images
from mm_conformance.media.audio import decode_audio
from mm_conformance.media.formats import MediaError, open_container, reject_impostors
from mm_conformance.media.video import decode_animation, decode_video
from mm_conformance.query import Media

_COVER_ART = 0x400


def decode(content: bytes, num_frames: int | None = None) -> Media:
    reject_impostors(content)
    if (image := images.open_image(content)) is not None:
        if images.is_animation(image):
            return decode_animation(image, num_frames)
        return images.decode_image(image)
    with open_container(content) as container:
        streams = container.streams
        moving = any(not int(stream.disposition) & _COVER_ART for stream in streams.video)
        usable = streams.video if moving else streams.audio
        if not usable or usable[0].codec_context is None:
            raise MediaError("it holds no picture or sound that can be decoded. Convert it.")
    return decode_video(content, num_frames) if moving else decode_audio(content)


def resized(media: Media, factor: float) -> Media:
    if media.modality == "image":
        return replace(media, data=images.resize(media.data, factor))
    if media.modality == "video":
        return replace(media, data=np.stack([images.resize(f, factor) for f in media.data]))
    return media

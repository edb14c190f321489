"""Rejects files that pose as media, and opens video and audio files with PyAV.

PyAV is kept from following a file's references to other files or URLs.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from av.container import InputContainer

# FFmpeg's playlist formats (hls, concat, dash...) open other files, so they are not listed.
_CONTAINERS = (
    "mov,matroska,avi,mpegts,gif,apng,wav,w64,aiff,flac,mp3,ogg,aac,flv,mpeg,asf,caf,au,amr"
)


class MediaError(Exception):
    """A media file cannot be read, downloaded or decoded, or a field of a case is wrong.

    The message ends with the remedy. The `cases` package puts the name of the file or field in
    front, and raises the result as an `InputError`.
    """


def reject_impostors(content: bytes) -> None:
    """Raise a `MediaError` if the file is empty, a Git LFS pointer, a playlist or an HTML page."""
    start = content[:512].lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if not content:
        raise MediaError("the file is empty. Copy it again.")
    if start.startswith(b"version https://git-lfs"):
        raise MediaError("this is a Git LFS pointer. Run `git lfs pull`, or check out with LFS.")
    if start.startswith((b"#extm3u", b"ffconcat", b"[playlist]")) or b"<mpd" in start:
        raise MediaError("this is a playlist, which is never followed. Give the media file itself.")
    if start.startswith((b"<!doctype html", b"<html", b"<head", b"<body", b"<!--")):
        raise MediaError("this is an HTML page, perhaps an error page. Download the media itself.")


def cut_off(detail: object) -> MediaError:
    """Return the error for a file that is cut off or damaged, with `detail` as the evidence."""
    return MediaError(f"the file is cut off or damaged ({detail}). Copy it again.")


@contextmanager
def open_container(content: bytes) -> Iterator["InputContainer"]:
    """Open a video or audio file's content with PyAV, and turn PyAV's errors into `MediaError`."""
    import av  # Slow to import, and a suite of images never needs it.

    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
    # Before 19, which dropped the argument, PyAV raised on a title that is not UTF-8.
    is_strict = int(av.__version__.partition(".")[0]) < 19
    lenient: dict[str, Any] = {"metadata_errors": "ignore"} if is_strict else {}
    try:
        container = av.open(io.BytesIO(content), "r", container_options=options, **lenient)
    except (av.FFmpegError, OSError) as error:
        if content[4:8] == b"ftyp" or content[:4] in (b"RIFF", b"OggS", b"fLaC", b"\x1aE\xdf\xa3"):
            raise cut_off("its index or header is missing") from error
        raise MediaError(
            "this file cannot be decoded as an image, a video or audio. Convert it to PNG, MP4 or "
            "WAV."
        ) from error
    try:
        with container:
            yield container
    except av.FFmpegError as error:
        raise cut_off(error.strerror) from error
    except ValueError as error:
        raise cut_off(error) from error

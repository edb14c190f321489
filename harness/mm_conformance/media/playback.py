"""Decodes a video or audio stream as ffmpeg does: past damage, until nothing more can be read."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_LEAST_SHORTFALL_SECONDS, _LEAST_SHORTFALL = 0.25, 0.1
_LONGEST_STATED_SECONDS = 86400


@dataclass
class Playback:
    """One pass through a PyAV video or audio stream, which yields its packets or decoded frames.

    Damage that is met on the way sets `is_damaged`, and raises no error.
    """

    container: Any
    stream: Any
    decoder: Any = None
    """The PyAV decoder for the stream's packets. None means the stream's own decoder."""
    is_damaged: bool = False
    bytes_read: int = 0

    def packets(self, *streams: Any) -> Iterator[Any]:
        """Yield the packets of these streams, or of all streams if none is given.

        An error in reading ends the packets, and sets `is_damaged`.
        """
        import av

        try:
            yield from self.container.demux(*streams)
        except av.FFmpegError:
            self.is_damaged = True

    def frames(self) -> Iterator[Any]:
        """Yield the stream's decoded frames, and skip any packet that does not decode.

        A skipped packet, or a packet or frame that is marked as corrupt, sets `is_damaged`.
        """
        for packet in self.packets(self.stream):
            self.is_damaged |= packet.is_corrupt
            self.bytes_read += packet.size
            if packet.size:
                yield from self._decoded(packet)
        yield from self._decoded(None)

    def _decoded(self, packet: Any) -> Iterator[Any]:
        import av

        try:
            frames = (self.decoder or self.stream.codec_context).decode(packet)
        except av.FFmpegError:
            frames, self.is_damaged = [], True
        for frame in frames:
            self.is_damaged |= frame.is_corrupt
            yield frame


def damage_notes(is_damaged: bool, seconds: float, stated_seconds: float = 0) -> tuple[str, ...]:
    """Return a note for the reports if a file is damaged or plays much less than it states.

    `seconds` is the length that plays, and `stated_seconds` the length in the file's header, or 0
    if there is none. The result holds one note, or is empty if nothing is wrong.
    """
    missing = stated_seconds - seconds
    # A program that writes to a pipe states a huge length, as it cannot know the true one.
    is_believable = stated_seconds < _LONGEST_STATED_SECONDS
    if is_believable and missing > max(_LEAST_SHORTFALL_SECONDS, _LEAST_SHORTFALL * stated_seconds):
        return (
            f"it may be cut off: it is shorter than the {stated_seconds:.2f} s that it states. "
            f"Every side gets the {seconds:.2f} s that play",
        )
    if is_damaged:
        return (
            "the decoder reports damage, as in a file that was cut off or joined. "
            f"Every side gets the {seconds:.2f} s that play",
        )
    return ()

"""Small media files in every format, made in memory."""

import io
from fractions import Fraction

import av
import numpy as np
import pillow_heif
from PIL import Image

pillow_heif.register_heif_opener()

RED, GREEN, BLUE, YELLOW = (200, 30, 30), (30, 180, 60), (30, 40, 200), (230, 220, 40)


def picture():
    """64 by 48, with another colour in each corner, so that any turn or flip shows."""
    corners = np.array([[RED, GREEN], [BLUE, YELLOW]], np.uint8)
    return Image.fromarray(corners.repeat(24, 0).repeat(32, 1))


def saved(image, kind, **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def distance(pixels, expected):
    expected = np.asarray(expected)
    assert pixels.shape == expected.shape
    return np.abs(pixels.astype(float) - expected).mean()


def grey_frames(count, size=(64, 48)):
    """Frame n has the grey level 20 n."""
    return [Image.new("RGB", size, (20 * n % 256,) * 3) for n in range(count)]


def frame_numbers(media):
    return [round(frame.mean() / 20) for frame in media.data]


def animation(frames, kind, duration=100):
    return saved(frames[0], kind, save_all=True, append_images=frames[1:], duration=duration)


def video(frames, container="mp4", codec="libx264", *, times=None, sound=0, set_up=None, **muxing):
    """`times` are in tenths of a second, and `sound` is the seconds of a sound track."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format=container, options=muxing) as file:
        stream = file.add_stream(codec, rate=10)
        stream.width, stream.height = frames[0].size
        if set_up:
            set_up(stream)
        if sound:
            track = file.add_stream("libopus" if container == "webm" else "aac", rate=48000)
        for time, image in zip(times or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_image(image)
            frame.pts, frame.time_base = time, Fraction(1, 10)
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
        if sound:
            _mux_sound(file, track, tones(48000, [440, 440], sound), 48000)
    return buffer.getvalue()


def tones(rate, pitches, seconds=1.0):
    """One channel for each pitch."""
    time = np.arange(int(rate * seconds)) / rate
    return (0.5 * np.sin(2 * np.pi * np.outer(pitches, time))).astype(np.float32)


def pitches(media):
    spectrum = np.abs(np.fft.rfft(media.data))
    return [round(peak * media.rate / media.data.shape[1], -1) for peak in spectrum.argmax(1)]


def sound(samples, rate, container="wav", codec="pcm_s16le", **muxing):
    buffer = io.BytesIO()
    with av.open(buffer, "w", format=container, options=muxing) as file:
        options = {"strict": "experimental"}
        stream = file.add_stream(codec, rate=rate, layout=_layout(samples), options=options)
        _mux_sound(file, stream, samples, rate)
    return buffer.getvalue()


def _layout(samples):
    return {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}[len(samples)]


def _mux_sound(file, stream, samples, rate):
    frame = av.AudioFrame.from_ndarray(samples.T.reshape(1, -1).copy(), "flt", _layout(samples))
    frame.sample_rate, frame.pts = rate, 0
    file.mux([*stream.encode(frame), *stream.encode(None)])

#!/usr/bin/env python3
"""Makes the media in cases/assets. Needs espeak-ng, the DejaVu fonts and scikit-image's data.

    pip install --no-deps --target /tmp/skimage scikit-image==0.26.0
    scripts/make-assets.py /tmp/skimage/skimage/data

Encoders differ between versions, so the committed files are the originals: other bytes
change the cases' digests.
"""

import argparse
import io
import subprocess
import textwrap
import wave
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import av
import numpy as np
import soxr
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageEnhance, ImageFont

from mm_conformance.media.decode import decode

PHOTOGRAPHS = {
    "astronaut": "astronaut.png",
    "brick": "brick.png",
    "camera": "camera.png",
    "chelsea": "chelsea.png",
    "clock": "clock_motion.png",
    "coffee": "coffee.png",
    "coins": "coins.png",
    "horse": "horse.png",
    "hubble": "hubble_deep_field.jpg",
    "rocket": "rocket.jpg",
}
COLOURS = {"red": "#e01b24", "blue": "#1c40d8", "orange": "#ff8c00", "green": "#26a269"}
PAGE = (
    "The harbour at Westmere opens at six in the morning, when the first ferry leaves for the "
    "islands. It carries 240 passengers, twelve cars and the post. In winter the crossing takes "
    "fifty minutes, and in a northerly wind it may take twice as long. The lighthouse on the "
    "outer rock was built in 1874 from granite that was cut on the mainland. Its lamp turns once "
    "every twenty seconds and can be seen from eighteen miles away. Three keepers lived there "
    "until 1962, and their log books are kept in the town library. Fishing boats land herring "
    "in spring and mackerel in summer. The market sells the catch by weight, and what is left "
    "at noon goes to the smokehouse behind the church. Visitors may walk along the sea wall, "
    "but the gate is locked at high tide. The harbour master posts the tide table every Monday, "
    "beside the list of vessels that are expected during the week."
)
ESPEAK_RATE = 22050
EXIF_ORIENTATION = 0x0112

Photos = dict[str, Image.Image]
Samples = NDArray[np.float32]


def font(size: int, face: str = "DejaVuSans") -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(f"{face}.ttf", size)


def canvas(size: tuple[int, int], colour: str = "white") -> tuple[Image.Image, ImageDraw.ImageDraw]:
    image = Image.new("RGB", size, colour)
    return image, ImageDraw.Draw(image)


def card(text: str, size: tuple[int, int], colour: str, ink: str = "white") -> Image.Image:
    image, draw = canvas(size, colour)
    height = min(size[1] * 2 // 3, size[0] // len(text))
    draw.text((size[0] / 2, size[1] / 2), text, ink, font(height, "DejaVuSans-Bold"), "mm")
    return image


def page(title: str, size: tuple[int, int], points: int, columns: int) -> Image.Image:
    image, draw = canvas(size)
    margin = size[0] // 24
    draw.text((margin, margin), title, "black", font(points * 2, "DejaVuSerif-Bold"))
    body = textwrap.fill(PAGE, columns)
    draw.multiline_text((margin, margin + points * 3), body, "black", font(points, "DejaVuSerif"))
    return image.convert("L")


def fine_print() -> Image.Image:
    """Thin strokes and hairlines, which each resize filter renders in its own way."""
    image, draw = canvas((1536, 1536))
    goods = ["Apples", "Bread", "Candles", "Dates", "Eggs", "Flour", "Ginger", "Honey", "Ink"]
    draw.text((60, 40), "INVOICE 40817", "black", font(64))
    for row in range(27):
        top = 160 + 50 * row
        line = f"{goods[row % 9]:<9} lot {row * 373 % 9000 + 1000}  {row * 7 % 23 + 1:>2} boxes"
        draw.text(
            (60, top), f"{line}  {row * 917 % 9973 / 100:6.2f}", "black", font(30, "DejaVuSansMono")
        )
        draw.line((60, top + 42, 1476, top + 42), "black")
        for left in range(1000, 1476, 3 + row % 5):
            draw.line((left, top, left, top + 34), "black")
    return image.convert("L")


def bar_chart() -> Image.Image:
    image, draw = canvas((640, 480))
    draw.text((320, 30), "Fruit sold in May", "black", font(32), "mm")
    bars = {"Apples": 42, "Plums": 17, "Oranges": 65, "Pears": 30}
    for n, ((name, value), colour) in enumerate(zip(bars.items(), COLOURS.values(), strict=True)):
        left, top = 70 + 140 * n, 420 - 5 * value
        draw.rectangle((left, top, left + 90, 420), colour)
        draw.text((left + 45, top - 16), str(value), "black", font(24), "mm")
        draw.text((left + 45, 445), name, "black", font(24), "mm")
    draw.line((40, 70, 40, 420, 620, 420), "black", 2)
    return image


def line_chart() -> Image.Image:
    image, draw = canvas((640, 480))
    draw.text((320, 30), "Visitors by year", "black", font(32), "mm")
    for value in range(0, 81, 20):
        draw.line((70, 420 - 4 * value, 610, 420 - 4 * value), "lightgrey")
        draw.text((60, 420 - 4 * value), str(value), "black", font(20), "rm")
    points = [(100 + 95 * n, 420 - 4 * value) for n, value in enumerate([12, 25, 21, 48, 74, 55])]
    draw.line(points, COLOURS["blue"], 4)
    for year, (x, y) in enumerate(points, 2015):
        draw.ellipse((x - 6, y - 6, x + 6, y + 6), COLOURS["red"])
        draw.text((x, 445), str(year), "black", font(20), "mm")
    return image


def shapes() -> Image.Image:
    image, draw = canvas((512, 384))
    draw.ellipse((30, 20, 190, 180), COLOURS["red"])
    draw.rectangle((330, 30, 480, 180), COLOURS["blue"])
    draw.polygon((110, 210, 20, 360, 200, 360), COLOURS["orange"])
    draw.regular_polygon((405, 285, 85), 6, fill=COLOURS["green"])
    return image


def hidden_colour() -> Image.Image:
    """A blue disc. Dropping the alpha band uncovers a red ground and a word."""
    image = card("HIDDEN", (448, 448), COLOURS["red"], "yellow")
    alpha = Image.new("L", image.size, 0)
    ImageDraw.Draw(image).ellipse((149, 20, 299, 170), COLOURS["blue"])
    ImageDraw.Draw(alpha).ellipse((149, 20, 299, 170), 255)
    image.putalpha(alpha)
    return image


def collage(photos: Photos, names: list[str], size: tuple[int, int], columns: int) -> Image.Image:
    """One subject in each tile, so that tiles in another order make another picture."""
    image, _ = canvas(size)
    width, height = -(-size[0] // columns), -(-size[1] * columns // len(names))
    for n, name in enumerate(names):
        tile = photos[name].resize((width, height), Image.Resampling.LANCZOS)
        image.paste(tile, (n % columns * width, n // columns * height))
    return image


def stripes(width: int, height: int) -> Image.Image:
    image, draw = canvas((width, height))
    for n, colour in enumerate(COLOURS.values()):
        draw.rectangle((n * width // 4, 0, width, height), colour)
    return image


def pictures(photos: Photos) -> dict[str, Image.Image]:
    four = ["chelsea", "rocket", "coffee", "astronaut"]
    return {f"{name}.jpg": photo for name, photo in photos.items()} | {
        "fine-print.png": fine_print(),
        "dense-page.png": page("Westmere Harbour", (768, 768), 24, 54),
        "bar-chart.png": bar_chart(),
        "line-chart.png": line_chart(),
        "shapes.png": shapes(),
        "alpha.png": hidden_colour(),
        "low-contrast.png": ImageEnhance.Contrast(photos["chelsea"]).enhance(0.12),
        "large-landscape.jpg": collage(photos, four, (1600, 1200), 2),
        "large-portrait.jpg": collage(photos, ["rocket", "chelsea"], (800, 1600), 1),
        # One pixel either side of the tiles of LLaVA (336), InternVL (448) and SmolVLM (512).
        "edge-337x335.jpg": photos["astronaut"].resize((337, 335)),
        "edge-449x447.jpg": photos["coffee"].resize((449, 447)),
        "edge-1024x513.jpg": collage(photos, ["coffee", "rocket"], (1024, 513), 2),
        # Qwen2-VL refuses an aspect ratio above 200.
        "one-pixel-high.png": stripes(96, 1),
        "three-pixels-high.png": stripes(96, 3),
        "pair-cat.jpg": photos["chelsea"].resize((448, 300)),
        "pair-rocket.jpg": photos["rocket"].resize((448, 300)),
    }


def save_sideways(photo: Image.Image, path: Path) -> None:
    exif = Image.Exif()
    exif[EXIF_ORIENTATION] = 6
    photo.transpose(Image.Transpose.ROTATE_90).save(path, quality=88, exif=exif)


def save_video(frames: Iterable[Image.Image], path: Path, rate: int) -> None:
    with av.open(str(path), "w", options={"fflags": "+bitexact"}) as container:
        codec = "libvpx-vp9" if path.suffix == ".webm" else "libx264"
        # One keyframe: a decoder that seeks to keyframes repeats the first picture.
        options = {"g": "1000", "sc_threshold": "0", "crf": "24", "threads": "1"}
        stream: Any = container.add_stream(codec, rate=rate, options=options)
        stream.width, stream.height, stream.pix_fmt = 320, 240, "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode(None))


def moving_ball(step: int) -> Image.Image:
    image, draw = canvas((320, 240), COLOURS["blue"])
    draw.rectangle((0, 190, 320, 240), COLOURS["orange"])
    draw.ellipse((10 + 10 * step, 120, 80 + 10 * step, 190), COLOURS["red"])
    return image


def save_videos(photos: Photos, folder: Path) -> None:
    size = 320, 240
    numbers = (card(str(n), size, "white", "black") for n in range(1, 11))
    save_video(numbers, folder / "numbered.mp4", 2)
    save_video(map(moving_ball, range(24)), folder / "ball.mp4", 12)
    slides = [photos[name].resize(size) for name in ("chelsea", "coffee", "rocket", "astronaut")]
    save_video(slides, folder / "slides.webm", 1)
    pan = (photos["coffee"].crop((12 * n, 80, 12 * n + 320, 320)) for n in range(24))
    save_video(pan, folder / "pan.mp4", 24)


def speak(text: str, rate: int, voice: str = "en-us") -> Samples:
    command = ["espeak-ng", "-v", voice, "-s", "150", "--stdout", text]
    with wave.open(
        io.BytesIO(subprocess.run(command, capture_output=True, check=True).stdout)
    ) as f:
        samples = np.frombuffer(f.readframes(f.getnframes()), "<i2").astype(np.float32) / 32768
    last_sound = np.flatnonzero(np.abs(samples) > 0.02)[-1]
    return np.asarray(soxr.resample(samples[: last_sound + 1] * 0.8, ESPEAK_RATE, rate))


def save_sound(channels: list[Samples], path: Path, rate: int, pause: float = 0.3) -> None:
    length = max(map(len, channels)) + int(pause * rate)
    samples = np.stack([np.pad(channel, (0, length - len(channel))) for channel in channels])
    # Real recordings have a noise floor. In digital silence, log-mel features magnify rounding.
    samples += np.random.default_rng(0).normal(0, 0.001, samples.shape).astype(np.float32)
    layout = "stereo" if len(channels) == 2 else "mono"
    codec = {".wav": "pcm_s16le", ".flac": "flac", ".mp3": "mp3"}[path.suffix]
    with av.open(str(path), "w", options={"fflags": "+bitexact"}) as container:
        stream: Any = container.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples, "fltp", layout)
        frame.sample_rate = rate
        container.mux([*stream.encode(frame), *stream.encode(None)])


def save_sounds(folder: Path) -> None:
    clips = {
        "weather-16k.wav": (16000, "The weather today is sunny, with a light wind from the west."),
        "train-22k.wav": (22050, "The next train to London leaves from platform four."),
        "library-44k.mp3": (44100, "Please return your books to the library before Friday."),
        "phone-8k.wav": (8000, "Thank you for calling. Please leave a message."),
        "harbour-16k.flac": (16000, PAGE[: PAGE.index(" In winter")]),
    }
    for name, (rate, text) in clips.items():
        save_sound([speak(text, rate)], folder / name, rate)
    counting = speak("One, two, three, four, five, six, and the last word is window", 16000)
    save_sound([counting], folder / "to-the-end-16k.flac", 16000, pause=0)
    # The channels take turns, so either one alone is half of the sentence.
    left, right = speak("Good morning, everyone,", 48000), speak("and welcome to the show.", 48000)
    right = np.pad(right, (len(left) + 9600, 0))
    save_sound([left, right], folder / "stereo-48k.flac", 48000)


def save_look_alikes(folder: Path) -> None:
    """Each has the very bytes of another asset, or nearly, and is not the same input."""
    wide = Image.open(folder / "chelsea.jpg").convert("RGB").resize((192, 128))
    wide.save(folder / "alike-wide.png", optimize=True)
    Image.frombytes("RGB", (128, 192), wide.tobytes()).save(folder / "alike-tall.png")
    ImageDraw.Draw(wide).ellipse((56, 24, 136, 104), COLOURS["blue"])
    wide.save(folder / "alike-marked.png", optimize=True)
    with wave.open(str(folder / "phone-8k.wav")) as slow:
        samples = slow.readframes(slow.getnframes())
    with wave.open(str(folder / "alike-12k.wav"), "wb") as fast:
        fast.setparams((1, 2, 12000, 0, "NONE", ""))
        fast.writeframes(samples)


def save_long_sounds(folder: Path) -> None:
    """Past one window of 30 seconds and past two, with words to the end."""
    names = ("harbour-16k.flac", "weather-16k.wav", "train-22k.wav", "library-44k.mp3")
    sounds = [
        decode((folder / name).read_bytes(), None) for name in (*names, "to-the-end-16k.flac")
    ]
    speech = np.concatenate([soxr.resample(each.data[0], each.rate, 16000) for each in sounds])
    for seconds in (36, 67):
        samples = np.resize(speech[::-1], 16000 * seconds)[::-1].copy()
        save_sound([samples], folder / f"long-{seconds}s.mp3", 16000, pause=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path, help="scikit-image's skimage/data folder")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "cases" / "assets")
    arguments = parser.parse_args()
    folder = arguments.out
    folder.mkdir(parents=True, exist_ok=True)
    photos = {name: Image.open(arguments.photographs / file) for name, file in PHOTOGRAPHS.items()}
    photos["horse"] = photos["horse"].convert("L")
    photos["hubble"] = photos["hubble"].crop((0, 0, 768, 640))
    for name, image in pictures(photos).items():
        image.save(folder / name, quality=88 if max(image.size) < 700 else 75, optimize=True)
    save_sideways(photos["rocket"], folder / "exif-6.jpg")
    save_videos(photos, folder)
    save_sounds(folder)
    save_look_alikes(folder)
    save_long_sounds(folder)


if __name__ == "__main__":
    main()

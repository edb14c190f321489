"""Files that are not what they seem are named as such, and never read as something less."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from mm_conformance.media.decode import decode
from mm_conformance.media.formats import MediaError, open_container
from tests.media.samples import animation, saved, sound, tones, video

IMAGES = ["PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF"]


@functools.cache
def whole_files():
    noise = np.random.default_rng(0).integers(0, 256, (20, 48, 64, 3), np.uint8)
    frames = [Image.fromarray(pixels) for pixels in noise]
    speech = tones(48000, [440, 1000], 3)
    return {kind: saved(frames[0], kind) for kind in IMAGES} | {
        "animated GIF": animation(frames[:5], "GIF"),
        "animated PNG": animation(frames[:5], "PNG"),
        "animated WebP": animation(frames[:5], "WEBP"),
        "MP4": video(frames),
        "WebM": video(frames, "webm", "libvpx"),
        "WebM with sound": video(frames, "webm", "libvpx", sound=2),
        "AVI": video(frames, "avi", "mpeg4"),
        "WAV": sound(speech, 48000),
        "FLAC": sound(speech, 48000, "flac", "flac"),
        "MP3": sound(speech, 48000, "mp3", "mp3"),
        "Ogg": sound(speech, 48000, "ogg", "libopus"),
        "M4A": sound(speech, 48000, "ipod", "aac"),
    }


def test_a_whole_file_gets_no_note():
    assert [name for name, content in whole_files().items() if decode(content).notes] == []


@pytest.mark.parametrize("kept", [0.05, 0.3, 0.5, 0.8])
def test_a_cut_off_file_is_refused_or_noted(kept):
    outcomes = {}
    for name, content in whole_files().items():
        try:
            outcomes[name] = str(decode(content[: int(len(content) * kept)]).notes)
        except MediaError as error:
            outcomes[name] = str(error)
    del outcomes["Ogg"]  # It states no length.
    assert {name: text for name, text in outcomes.items() if "cut off" not in text} == {}


@pytest.mark.parametrize("name", ["WAV", "FLAC", "MP3", "Ogg"])
def test_the_first_half_of_a_sound_is_read(name):
    whole = decode(whole_files()[name]).data
    half = decode(whole_files()[name][: len(whole_files()[name]) // 2]).data
    assert 0.3 < half.shape[1] / whole.shape[1] < 0.55
    assert np.array_equal(half[:, :40000], whole[:, :40000])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12\n", "Git LFS"),
        (b"<!DOCTYPE html>\n<title>404</title>", "HTML page"),
        (b"\xef\xbb\xbf\r\n  <html><body>Sign in</body></html>", "HTML page"),
        (b"<!-- cached -->\n<!doctype html><title>Forbidden</title>", "HTML page"),
        (b"Plain words.", "cannot be decoded as an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "cannot be decoded as an image"),
    ],
)
def test_an_impostor_is_named(content, message):
    with pytest.raises(MediaError, match=message):
        decode(content)


@pytest.mark.parametrize(
    "playlist",
    [
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nprivate.wav\n#EXT-X-ENDLIST\n",
        "ffconcat version 1.0\nfile private.wav\n",
        '<?xml version="1.0"?><MPD profiles="urn:mpeg:dash"><BaseURL>private.wav</BaseURL></MPD>',
    ],
)
def test_a_playlist_opens_nothing_else(playlist, tmp_path, monkeypatch):
    (tmp_path / "private.wav").write_bytes(whole_files()["WAV"])
    monkeypatch.chdir(tmp_path)
    with pytest.raises(MediaError, match="playlist"):
        decode(playlist.encode())
    # FFmpeg refuses too, should a playlist ever get past its signature.
    with pytest.raises(MediaError), open_container(playlist.encode()):
        pass


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.data())
def test_damage_gives_media_or_a_message(data):
    content = bytearray(whole_files()[data.draw(st.sampled_from(sorted(whole_files())))])
    places = st.integers(-400, 400) | st.integers(0, len(content) - 1)
    for place, value in data.draw(st.lists(st.tuples(places, st.integers(0, 255)), max_size=6)):
        content[place] = value
    try:
        media = decode(bytes(content))
    except MediaError as error:
        assert str(error).endswith(".")
    else:
        assert media.data.size > 0
        assert media.data.ndim == {"audio": 2, "image": 3, "video": 4}[media.modality]

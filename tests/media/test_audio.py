import base64

import numpy as np
import pytest

from mm_conformance.media.audio import to_mono
from mm_conformance.media.decode import decode
from mm_conformance.media.formats import MediaError
from mm_conformance.media.previews import preview
from mm_conformance.protocol.query import Media
from tests.media.samples import picture, pitches, saved, sound, tones

FORMATS = [
    ("wav", "pcm_u8", "audio/wav"),
    ("wav", "pcm_s16le", "audio/wav"),
    ("wav", "pcm_s24le", "audio/wav"),
    ("wav", "pcm_f32le", "audio/wav"),
    ("aiff", "pcm_s16be", "audio/aiff"),
    ("flac", "flac", "audio/flac"),
    ("mp3", "mp3", "audio/mpeg"),
    ("ogg", "vorbis", "audio/ogg"),
    ("ogg", "libopus", "audio/ogg"),
    ("ipod", "aac", "audio/mp4"),
    ("webm", "libopus", "audio/webm"),
]


@pytest.mark.parametrize(("container", "codec", "mime_type"), FORMATS)
def test_every_format_keeps_channels_length_and_loudness(container, codec, mime_type):
    media = decode(sound(tones(48000, [440, 1000]), 48000, container, codec))
    assert (media.modality, media.rate, media.mime_type) == ("audio", 48000, mime_type)
    assert pitches(media) == [440, 1000]
    assert media.data.shape[1] == pytest.approx(48000, abs=1100)
    assert media.data.std() == pytest.approx(0.5 / 2**0.5, rel=0.1)


@pytest.mark.parametrize("rate", [8000, 11025, 22050, 44100, 96000])
@pytest.mark.parametrize("channels", [1, 6, 8])
def test_any_common_rate_and_channel_count(rate, channels):
    expected = [200 + 100 * n for n in range(channels)]
    media = decode(sound(tones(rate, expected), rate))
    assert (media.rate, pitches(media)) == (rate, expected)


def test_a_wav_from_a_pipe_states_no_length():
    content = bytearray(sound(tones(16000, [440]), 16000))
    size_of_data = content.index(b"data") + 4
    content[4:8] = content[size_of_data : size_of_data + 4] = b"\xff" * 4
    assert decode(bytes(content)).data.shape == (1, 16000)


def test_cover_art_does_not_make_a_video():
    art = b"\0image/png\0\x03\0" + saved(picture(), "PNG")
    frame = b"APIC" + len(art).to_bytes(4, "big") + b"\0\0" + art
    tag = b"ID3\x03\0\0" + bytes([0, 0, len(frame) >> 7, len(frame) & 127]) + frame
    content = tag + sound(tones(44100, [440]), 44100, "mp3", "mp3", id3v2_version="0")
    assert pitches(decode(content)) == [440]


def test_samples_that_are_not_numbers_are_refused():
    with pytest.raises(MediaError, match="not finite"):
        decode(sound(np.full((1, 100), np.nan, np.float32), 16000, codec="pcm_f32le"))


def test_clips_of_two_rates_joined_end_to_end_are_read_at_the_first():
    parts = (sound(tones(rate, [440]), rate, "adts", "aac") for rate in (48000, 16000))
    media = decode(b"".join(parts))
    assert pitches(media) == [440]
    assert media.data.shape[1] / media.rate == pytest.approx(2, abs=0.2)


def test_mono_is_the_mean_of_the_channels():
    stereo = tones(16000, [440, 1000])
    assert np.allclose(to_mono(Media("audio", stereo, 16000), 16000).data, stereo.mean(0))


@pytest.mark.parametrize("rate", [8000, 22050, 44100, 48000])
def test_the_two_resamplers_agree_without_being_the_same(rate):
    media = Media("audio", tones(rate, [440]), rate)
    first, second = (to_mono(media, 16000, second_resampler=flag).data for flag in (False, True))
    for samples in (first, second):
        assert np.abs(samples - tones(16000, [440]))[:, 200:-200].max() < 0.002
    assert not np.array_equal(first, second)


@pytest.mark.parametrize("second", [False, True])
@pytest.mark.parametrize(("samples", "expected"), [(1, 1), (10, 4), (1001, 364)])
def test_resampled_lengths_round_up(second, samples, expected):
    media = Media("audio", np.ones((1, samples), np.float32), 44100)
    assert to_mono(media, 16000, second_resampler=second).data.shape == (1, expected)


def test_a_preview_can_be_played():
    (uri,), _ = preview(Media("audio", tones(48000, [440, 440]), 48000))
    assert pitches(decode(base64.b64decode(uri.removeprefix("data:audio/mpeg;base64,")))) == [440]


def test_a_title_that_is_not_utf8_is_no_obstacle():
    def chunk(name, content):
        return name + len(content).to_bytes(4, "little") + content

    layout = chunk(b"fmt ", bytes.fromhex("01000100803e0000007d000002001000"))
    title = chunk(b"LIST", b"INFO" + chunk(b"INAM", b"caf\xe9\0\0"))
    content = chunk(b"RIFF", b"WAVE" + layout + title + chunk(b"data", bytes(3200)))
    assert decode(content).data.shape == (1, 1600)

"""Files as ffmpeg, phones and scripts really write them."""

import io
import struct
import subprocess

import numpy as np
import pytest
from PIL import Image

from mm_conformance.media.decode import decode
from mm_conformance.media.formats import MediaError
from testbed.components import program
from tests.media.samples import distance, grey_frames, picture, pitches, saved, sound, tones, video

PATTERN = "-f lavfi -i testsrc=size=96x64:rate=30:duration=3"
TONE = "-f lavfi -i sine=frequency=440:duration=3"


@pytest.fixture
def ffmpeg(tmp_path):
    """Runs each line, and gives the file that is named, or else what the last line printed."""

    def run(*lines, file=None):
        for line in lines:
            command = [program("ffmpeg"), "-v", "error", "-y", *line.split()]
            done = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
        return (tmp_path / file).read_bytes() if file else done.stdout

    picture().save(tmp_path / "base.png")
    return run


@pytest.mark.parametrize(
    ("lines", "file", "frames"),
    [
        ([f"{PATTERN} {TONE} a.avi"], "a.avi", 90),
        ([f"{PATTERN} -pix_fmt yuv420p a.mp4", "-i a.mp4 -c copy a.avi"], "a.avi", 90),
        ([f"{PATTERN} -c:v libvpx -g 30 -f segment -segment_time 1 s%d.webm"], "s1.webm", 30),
        ([f"{PATTERN} -pix_fmt yuv420p a.mp4", "-ss 1 -i a.mp4 -c copy b.mp4"], "b.mp4", 60),
    ],
)
def test_a_whole_video_is_read_without_a_note(ffmpeg, lines, file, frames):
    media = decode(ffmpeg(*lines, file=file))
    assert (media.total_frames, media.notes) == (frames, ())


def test_packets_that_show_no_frame_are_not_counted(ffmpeg):
    encode = f"{PATTERN} -c:v libvpx -pix_fmt yuv420p -auto-alt-ref 1 -lag-in-frames 16"
    content = ffmpeg(f"{encode} -pass 1 -f null -", f"{encode} -pass 2 a.webm", file="a.webm")
    packets = ffmpeg("-i a.webm -c copy -f framecrc -").decode().count("\n0,")
    media = decode(content)
    assert (packets > 90, media.total_frames, media.rate, media.notes) == (True, 90, 30, ())


@pytest.mark.parametrize(
    ("line", "file", "seconds"),
    [
        (f"{TONE} -f segment -segment_time 2 s%d.webm", "s1.webm", 1),
        (f"{TONE} -af adelay=1000 -q:a 0 -metadata title=Information -f mp3 -", None, 4),
        (f"{TONE} -f wav -", None, 3),
        (f"{TONE} -f flac -", None, 3),
    ],
)
def test_a_whole_sound_is_read_without_a_note(ffmpeg, line, file, seconds):
    media = decode(ffmpeg(line, file=file))
    assert media.data.shape[1] / media.rate == pytest.approx(seconds, abs=0.1)
    assert media.notes == ()


def test_two_mp3_files_joined_end_to_end_are_read(ffmpeg):
    media = decode(2 * ffmpeg(f"{TONE} a.mp3", file="a.mp3"))
    assert media.data.shape[1] / media.rate == pytest.approx(6, abs=0.2)


def test_a_big_endian_wav_is_read():
    samples = (tones(16000, [440]) * 32767).astype(">i2").tobytes()
    layout = struct.pack(">4sIHHIIHH", b"fmt ", 16, 1, 1, 16000, 32000, 2, 16)
    body = b"WAVE" + layout + struct.pack(">4sI", b"data", len(samples)) + samples
    media = decode(struct.pack(">4sI", b"RIFX", len(body)) + body)
    assert (media.data.shape, pitches(media), media.notes) == ((1, 16000), [440], ())


def test_a_tiff_of_12_bits_reaches_white():
    tags = {256: 2, 257: 1, 258: 12, 259: 1, 262: 1, 273: 8, 277: 1, 278: 1, 279: 3}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    content = b"II*\0\x0c\0\0\0" + b"\x00\x0f\xff\0" + struct.pack("<H", 9) + entries + bytes(4)
    assert decode(content).data[0, :, 0].tolist() == [0, 255]


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("flip", ["hflip", "vflip"])
def test_a_mirrored_video_is_shown_as_ffmpeg_shows_it(ffmpeg, tmp_path, degrees, flip):

    content = video(
        [picture()] * 2, "mov", set_up=lambda s: s.set_display_rotation(degrees, **{flip: True})
    )
    (tmp_path / "a.mov").write_bytes(content)
    shown = Image.open(io.BytesIO(ffmpeg("-i a.mov -frames:v 1 -c:v png -f image2pipe -")))
    assert distance(decode(content).data[0], shown.convert("RGB")) < 8


@pytest.mark.parametrize(("curve", "name"), [("smpte2084", "PQ"), ("arib-std-b67", "HLG")])
def test_hdr_is_noted(ffmpeg, curve, name):
    line = f"-loop 1 -t 1 -i base.png -pix_fmt yuv420p10le -color_trc {curve} a.mov"
    (note,) = decode(ffmpeg(line, file="a.mov")).notes
    assert f"HDR ({name})" in note


def test_half_of_an_rf64_file_is_read_and_noted():
    content = sound(tones(48000, [440], 2), 48000, rf64="always")
    (note,) = decode(content[: len(content) // 2]).notes
    assert "shorter than the 2.00 s that it states" in note


def test_half_of_a_file_that_states_no_length_is_read(ffmpeg):
    content = ffmpeg(f"{PATTERN} -c:v mpeg4 -f matroska -")
    assert 20 < decode(content[: len(content) // 2]).total_frames < 70


def test_a_video_gives_its_sound_track_on_request():
    media = decode(video(grey_frames(10), sound=2), sound_track=True)
    assert (media.modality, pitches(media), media.notes) == ("audio", [440, 440], ())
    assert np.isclose(media.data.shape[1] / media.rate, 2, atol=0.1)
    with pytest.raises(MediaError, match="no audio track"):
        decode(video(grey_frames(10)), sound_track=True)


@pytest.mark.parametrize("kind", ["avi", "flv", "mpeg", "asf"])
def test_a_video_that_was_written_to_a_pipe_is_read(ffmpeg, kind):
    media = decode(ffmpeg(f"{PATTERN} -f {kind} -"))
    assert (media.total_frames, media.notes) == (90, ())


def test_two_transport_streams_joined_end_to_end_keep_their_rate(ffmpeg):
    media = decode(2 * ffmpeg(f"{PATTERN} -pix_fmt yuv420p -c:v libx264 -f mpegts -"))
    assert (media.total_frames, round(media.rate)) == (180, 30)


def test_further_pages_and_sound_tracks_are_noted(ffmpeg):
    pages = saved(picture(), "TIFF", save_all=True, append_images=[picture()])
    tracks = ffmpeg(f"{TONE} {TONE} -map 0 -map 1 a.mka", file="a.mka")
    assert ["only the first" in decode(each).notes[0] for each in (pages, tracks)] == [True, True]

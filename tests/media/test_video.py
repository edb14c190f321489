from fractions import Fraction

import numpy as np
import pytest

from mm_conformance.media.decode import decode, resized
from mm_conformance.media.formats import MediaError
from tests.media.samples import animation, distance, frame_numbers, grey_frames, picture, video

CONTAINERS = [
    ("mp4", "libx264"),
    ("mov", "libx264"),
    ("webm", "libvpx-vp9"),
    ("matroska", "libx264"),
    ("avi", "mpeg4"),
    ("mpegts", "libx264"),
]


@pytest.mark.parametrize(("container", "codec"), CONTAINERS)
def test_frames_are_sampled_evenly_from_first_to_last(container, codec):
    media = decode(video(grey_frames(10), container, codec), 4)
    assert frame_numbers(media) == [0, 3, 6, 9]
    assert (media.frame_indices, media.total_frames, media.rate) == ((0, 3, 6, 9), 10, 10)


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP"])
def test_an_animation_is_a_video(kind):
    media = decode(animation(grey_frames(10), kind), 4)
    assert (media.modality, frame_numbers(media), media.rate) == ("video", [0, 3, 6, 9], 10)


@pytest.mark.parametrize(("frames", "expected"), [(1, 1), (3, 3), (12, 8)])
def test_the_default_is_eight_frames_or_all(frames, expected):
    assert len(decode(video(grey_frames(frames))).data) == expected


@pytest.mark.parametrize(("container", "codec"), CONTAINERS[:4])
def test_a_longer_sound_track_changes_nothing(container, codec):
    media = decode(video(grey_frames(10), container, codec, sound=3), 4)
    assert (media.modality, frame_numbers(media)) == ("video", [0, 3, 6, 9])


def test_a_fragmented_mp4_is_read():
    content = video(grey_frames(10), movflags="frag_keyframe+empty_moov")
    assert frame_numbers(decode(content, 4)) == [0, 3, 6, 9]


@pytest.mark.parametrize(("container", "codec"), CONTAINERS[:3])
def test_a_variable_rate_is_sampled_in_time(container, codec):
    # Frame 3 stays on the screen from 0.3 s to 2.7 s.
    content = video(grey_frames(7), container, codec, times=[0, 1, 2, 3, 27, 28, 29])
    assert frame_numbers(decode(content, 4))[1:3] == [3, 3]


def test_an_animation_with_a_pause_is_sampled_in_time():
    content = animation(grey_frames(4), "GIF", duration=[100, 2000, 100, 1000])
    assert frame_numbers(decode(content, 4))[1:] == [1, 1, 3]


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_a_phones_rotation_is_applied(degrees):
    stored = picture().rotate(-degrees, expand=True)
    content = video([stored] * 2, set_up=lambda stream: stream.set_display_rotation(degrees))
    assert distance(decode(content).data[0], picture()) < 8


def test_pixels_that_are_not_square_are_stretched():
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    assert decode(video(grey_frames(2), set_up=widen)).data.shape == (2, 48, 128, 3)


def test_the_factor_resizes_frames_and_keeps_their_times():
    whole = decode(video(grey_frames(10)), 4)
    half = resized(whole, 0.5)
    assert half.data.shape == (4, 24, 32, 3)
    assert (half.frame_indices, half.rate) == (whole.frame_indices, whole.rate)
    assert np.array_equal(frame_numbers(half), frame_numbers(whole))


def test_more_frames_than_the_clip_has_are_refused():
    with pytest.raises(MediaError, match="num_frames is 5, but the clip has only 4"):
        decode(video(grey_frames(4)), 5)

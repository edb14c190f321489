"""Messages on a worker's pipes."""

import io

import numpy as np

from mm_conformance.protocol import wire


def test_an_array_that_repeats_is_sent_once_and_arrives_as_copies():
    picture, other = np.arange(30_000, dtype=np.int16).reshape(100, -1), np.ones(3)
    sent = {"passes": [{"media": picture, "file": b"png"}, other, picture], "last": other}
    pipe = io.BytesIO(b"".join(wire.pack(sent)))
    assert len(pipe.getvalue()) < 1.1 * picture.nbytes
    got = wire.unpack(lambda size: bytearray(pipe.read(size)))
    first, between, again = got["passes"]
    assert np.array_equal(first["media"], picture) and first["file"] == b"png"
    first["media"][:] = between[:] = 0
    assert np.array_equal(again, picture) and np.array_equal(got["last"], other)

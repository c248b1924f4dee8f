"""The frame decoder gives the same payloads however the stream is cut."""

import random
import struct

import pytest

from shoal.wire.frames import MAX_FRAME, FrameDecoder, FrameError, frame

PAYLOADS = [b"", b"a", b"", frame(b"a frame inside a frame"), b"\0" * 4, bytes(range(256)) * 2]
STREAM = b"".join(map(frame, PAYLOADS))


def test_a_frame_is_its_length_and_then_its_bytes():
    assert frame(b"abc") == b"\x03\0\0\0abc"


def test_whole():
    assert FrameDecoder().feed(STREAM) == PAYLOADS


def test_byte_by_byte_each_payload_comes_with_its_last_byte():
    decoder = FrameDecoder()
    for payload in PAYLOADS:
        *early, last = (decoder.feed(bytes([byte])) for byte in frame(payload))
        assert not any(early)
        assert last == [payload]


def test_trailing_bytes_are_kept_for_the_next_frame():
    for cut in range(len(STREAM) + 1):
        decoder = FrameDecoder()
        assert decoder.feed(frame(b"first") + STREAM[:cut]) + decoder.feed(STREAM[cut:]) == [b"first", *PAYLOADS]
        assert decoder.feed(frame(b"next")) == [b"next"]


def test_feeding_nothing_gives_nothing_and_loses_nothing():
    decoder = FrameDecoder()
    assert [decoder.feed(data) for data in (b"", b"\x01\0", b"", b"\0\0", b"", b"x", b"")] == [[]] * 5 + [[b"x"], []]


def test_random_streams_cut_at_random_give_each_payload_as_soon_as_it_is_whole():
    for seed in range(300):
        rng = random.Random(seed)
        payloads = [rng.randbytes(rng.choice([0, 1, 3, 4, 5, 100, 70_000])) for _ in range(rng.randint(1, 12))]
        stream, ends = b"", []
        for payload in payloads:
            stream += frame(payload)
            ends.append(len(stream))
        decoder, decoded, start = FrameDecoder(), [], 0
        while start < len(stream):
            end = start + rng.choice([1, 2, 3, 4, 7, 90, 65_536])
            decoded += decoder.feed(stream[start:end])
            assert len(decoded) == sum(boundary <= end for boundary in ends), seed
            start = end
        assert decoded == payloads, seed
        assert {type(payload) for payload in decoded} == {bytes}


@pytest.mark.parametrize("cut", range(4))
def test_a_length_over_the_limit_is_refused_as_soon_as_it_is_read(cut):
    header, decoder = struct.pack("<I", MAX_FRAME + 1), FrameDecoder()
    assert decoder.feed(header[:cut]) == []
    with pytest.raises(FrameError, match="over the limit of 2,147,483,648"):
        decoder.feed(header[cut:])

"""Decode takes exactly the frames that make up a cache."""

import pytest
import torch
import xxhash

from twinserve.v1.worker_pb2 import CacheFrame, TokenRange
from twinserve_engine.cache.layout import CacheLayout, KvPart, StatePart
from twinserve_engine.layers.block import KvShape, StateShape
from twinserve_engine.transport.grpc_fetcher import FrameOrder
from twinserve_engine.transport.interface import HandoffError

KIMI_LINEAR = CacheLayout(torch.bfloat16, 7, KvShape(1, 576), 20, StateShape(32, 128, 3))


def receive(parts, tokens, extra_bytes=0, damage=0):
    order = FrameOrder(KIMI_LINEAR, tokens)
    for part in parts:
        if isinstance(part, KvPart):
            frame = CacheFrame(kv=TokenRange(start=part.start, count=part.count))
        else:
            frame = CacheFrame(state_layer=part.layer)
        data = bytes(KIMI_LINEAR.part_bytes(part) + extra_bytes)
        frame.checksum = xxhash.xxh3_64_intdigest(data)
        assert order.accept(frame, data[:-1] + bytes([damage])) == part
    order.check_complete()


def test_sizes_of_kimi_linear():
    assert (KIMI_LINEAR.token_bytes, KIMI_LINEAR.slot_bytes) == (8064, 43_417_600)


def test_chunks_are_cut_into_small_frames_that_are_accepted():
    parts = KIMI_LINEAR.parts(0, 1000, False) + KIMI_LINEAR.parts(1000, 1001, True)
    assert max(map(KIMI_LINEAR.part_bytes, parts)) < 4 << 20
    receive(parts, 1001)


@pytest.mark.parametrize(
    ("parts", "extra_bytes", "message"),
    [
        ([KvPart(0, 11)], 0, "out of turn"),
        ([KvPart(0, 4), KvPart(5, 5)], 0, "out of turn"),
        ([KvPart(0, 10), StatePart(1)], 0, "out of turn"),
        ([KvPart(0, 10), *map(StatePart, range(21))], 0, "out of turn"),
        ([KvPart(0, 10)], 2, "bytes"),
        ([KvPart(0, 10), *map(StatePart, range(19))], 0, "early"),
    ],
)
def test_anything_else_is_refused(parts, extra_bytes, message):
    with pytest.raises(HandoffError, match=message):
        receive(parts, 10, extra_bytes)


def test_one_flipped_bit_is_refused():
    with pytest.raises(HandoffError, match="checksum"):
        receive([KvPart(0, 10)], 10, damage=1)

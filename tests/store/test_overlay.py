"""An overlay and its change, against the same writes to plain bytes."""

import random

import pytest

from nbmonitor.store.journal import BLOCK, Change, Overlay


@pytest.mark.parametrize("seed", range(20))
def test_writes_that_overlap_or_cross_blocks_read_back_and_apply(seed):
    chance = random.Random(seed)
    below = chance.randbytes(6 * BLOCK + 100)
    overlay = Overlay(lambda at, length: below[at : at + length], Change(len(below), len(below)))
    expected = bytearray(below)
    for turn in range(8):
        if turn == 6:
            overlay.expect_metadata()
        patches = [
            (chance.randrange(1, len(below)), chance.randbytes(chance.choice([8, 160, 9000])))
            for _ in range(1 + seed % 3)
        ]
        overlay.write_all(patches)
        for offset, data in patches:
            expected[offset : offset + len(data)] = data
        start = chance.randrange(len(below) - 5000)
        assert overlay.read_at(start, 5000) == expected[start : start + 5000]
    for block in range(6):
        part = slice(block * BLOCK, (block + 1) * BLOCK)
        assert overlay.patched_block(block, below[part]) == expected[part]
        assert (block in overlay.written_blocks()) == (below[part] != expected[part])
    change = overlay.change()
    applied = bytearray(below + change.tail)
    for offset, data in change.patches:
        applied[offset : offset + len(data)] = data
    assert applied == expected

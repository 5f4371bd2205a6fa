"""A tile and a block along it name pairs, wherever they stand in a subscript."""

import os

import ferrion
import ferrion.language as hl
import pytest
import torch

DEVICE = os.environ.get("FERRION_TEST_DEVICE", "cpu")


@pytest.mark.parametrize("block_size", [None, 1, 4])
@pytest.mark.parametrize("static", [True, False])
def test_a_cache_is_read_and_written_at_each_rows_position(block_size, static):
    @ferrion.kernel(autotune_effort="none", static_shapes=static)
    def swap(cache, position, new, counts, block_size: hl.constexpr):
        old, before = torch.empty_like(new), torch.empty_like(new)
        for b in hl.tile(cache.size(0), block_size=block_size):
            old[b, :, :] = cache[b, :, position[b], :]
            before[b, :, :] = cache[b.index, :, position[b] - 1, :]
            cache[b, :, position[b], :] = new[b, :, :]
            hl.atomic_add(counts, [position[b], slice(None), b], 1)
        return old, before

    cache, new = torch.randn(7, 3, 6, 5, device=DEVICE), torch.randn(7, 3, 5, device=DEVICE)
    position, rows = torch.tensor([1, 5, 0, 3, 3, -1, 2], device=DEVICE), torch.arange(7, device=DEVICE)
    want, counts = cache.clone(), torch.zeros(6, 2, 7, dtype=torch.int32, device=DEVICE)
    old, before = swap(cache, position, new, counts, block_size)
    assert torch.equal(old, want[rows, :, position, :])
    assert torch.equal(before, want[rows, :, position - 1, :])
    want[rows, :, position, :] = new
    assert torch.equal(cache, want)
    assert counts.sum() == 14 and (counts[position, :, rows] == 1).all()


def test_pairs_along_two_tiles_and_through_a_table():
    @ferrion.kernel(autotune_effort="none")
    def gather(cache, position, pages, table):
        out = torch.empty([cache.size(0), cache.size(1), cache.size(3)])
        for b, h in hl.tile(out.shape[:2]):
            at = position[b]
            out[b, h, :] = cache[b, h, at, :] + pages[table[b, at // 2], h, at % 2, :]
        return out

    cache, pages = torch.randn(7, 3, 6, 5, device=DEVICE), torch.randn(9, 3, 2, 5, device=DEVICE)
    position, table = torch.randint(6, [7], device=DEVICE), torch.randint(9, [7, 3], device=DEVICE)
    rows = torch.arange(7, device=DEVICE)
    want = cache[rows, :, position] + pages[table[rows, position // 2], :, position % 2]
    assert torch.equal(gather(cache, position, pages, table), want)

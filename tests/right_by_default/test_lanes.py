"""Which lanes meet, which count, and what each draws, does not depend on a tile's size."""

import ferrion
import ferrion.language as hl
import pytest
import torch
from support import DEVICE, check, ones


def sized(function, *block_sizes):
    return ferrion.kernel(function, config=ferrion.Config(block_sizes=list(block_sizes)))


def subtract_label(p, labels):
    for r in hl.tile(p.size(0)):
        p[r, labels[r]] -= 1.0
    return p


def subtract_atomically(p, labels):
    for r in hl.tile(p.size(0)):
        hl.atomic_add(p, [r.index, labels[r]], -1.0)
    return p


def subtract_across_a_slice(p, labels):
    wide = p.T[:, None, :]
    for r in hl.tile(p.size(0)):
        wide[labels[r], :, r] = 0.0
    return p


def subtract_several(p, labels):
    twice = labels[:, None].repeat(1, 2)
    for r in hl.tile(p.size(0)):
        p[r, twice[r, :]] = 0.0
    return p


def subtract_in_given_tiles(p, labels):
    for outer in hl.tile(p.size(0)):
        for r in hl.tile(outer.begin, outer.end, block_size=2):
            p[r, labels[r]] = 0.0
    return p


@pytest.mark.parametrize(
    "function",
    [subtract_label, subtract_atomically, subtract_across_a_slice, subtract_several, subtract_in_given_tiles],
)
def test_row_paired_with_its_label(engine, function):
    labels = torch.tensor([0, 3, 2, 1, 1], device=DEVICE)
    check(sized(function, 4)(ones(5, 4), labels), 1 - torch.nn.functional.one_hot(labels))


def test_flat_position_names_one_element():
    def flatten(x):
        out = x.new_empty(x.numel())
        for t in hl.tile(x.numel()):
            out[t] = x[t.index // x.size(1), t.index % x.size(1)]
        return out

    x = torch.randn(5, 3, device=DEVICE)
    check(sized(flatten, 4)(x), x.flatten())


def test_stated_tiles_still_make_a_matrix():
    def chunks(x, rows):
        out = torch.zeros_like(x)
        for t in hl.tile(x.size(0), block_size=4):
            out[rows[t], t] = x[t, t.index - t.begin]
        return out

    x = torch.randn(8, 8, device=DEVICE)
    check(sized(chunks)(x, torch.arange(8, device=DEVICE)), torch.block_diag(x[:4, :4], x[4:, :4]))


@pytest.mark.parametrize(
    ("start", "step", "merge", "want"),
    [
        (float("-inf"), torch.maximum, torch.amax, -2),
        (1.0, torch.mul, torch.prod, -2048),
        (0.0, lambda total, v: total + v + 1, torch.sum, -11),
        (0.0, torch.add, torch.sum, -22),
    ],
)
def test_invalid_lanes_leave_a_carried_block_alone(engine, start, step, merge, want):
    def rows(x, start):
        out = x.new_empty(x.size(0))
        size = hl.register_block_size(x.size(1))
        for i in hl.tile(x.size(0)):
            so_far = hl.full([i, size], start)
            for j in hl.tile(x.size(1), block_size=size):
                so_far = step(so_far, x[i, j])
            out[i] = merge(so_far, 1)
        return out

    check(sized(rows, 4, 2)(ones(3, 11) * -2, start), ones(3) * want)


def dropout_by_batch(x):
    out = torch.empty_like(x)
    for batch, i in hl.tile(x.shape[:2], block_size=[1, None]):
        out[batch.begin, i, :] = torch.nn.functional.dropout(x[batch.begin, i, :], 0.5)
    return out


def noise_by_turn(x):
    out = torch.empty_like(x)
    for i in hl.tile(x.size(1)):
        for batch in hl.tile(x.size(0), block_size=1):
            out[batch.begin, i, :] = torch.randn_like(x[0, i, :])
    return out


def noise_until_done(x):
    out = torch.empty_like(x)
    for i in hl.tile(x.size(1)):
        batch = 0
        while batch < x.size(0) + torch.rand([]) - 1:
            out[batch, i, :] = torch.rand_like(x[0, i, :])
            batch += 1
    return out


def noise_over_ranges_that_overlap(x):
    out = torch.empty_like(x)
    for batch in hl.tile(x.size(0), block_size=1):
        for i in hl.tile(batch.begin, x.size(1)):
            out[batch.begin, i, :] = torch.rand_like(x[0, i, :])
    return out[:, x.size(0) :]


@pytest.mark.parametrize(
    "function", [dropout_by_batch, noise_by_turn, noise_until_done, noise_over_ranges_that_overlap]
)
def test_each_program_and_turn_draws_its_own_random_numbers(function):
    assert len(sized(function, 8)(ones(6, 20, 64)).unique(dim=0)) == 6

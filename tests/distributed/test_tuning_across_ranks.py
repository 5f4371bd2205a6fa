import json
import os
import tempfile
import warnings
from unittest import mock

import ferrion
import ferrion.language as hl
import pytest
import torch
import torch.distributed as dist
from ferrion import exc
from ferrion._tuning.ranks import GroupSession
from ranks import on_ranks


def add_to_the_right(x, buffer, right: hl.constexpr, trouble: hl.constexpr, group: hl.ProcessGroupName):
    """It updates a peer's memory, so every extra run must be undone. `trouble` spoils some block sizes."""
    theirs = torch.ops.symm_mem.get_remote_tensors(buffer, group)[right]
    block = hl.register_block_size(x.size(0))
    assert not (trouble and block == 8), "this rank cannot compile it"
    error = float(trouble and block == 32)
    for tile in hl.tile(x.size(0), block_size=block):
        hl.rank_barrier(buffer)
        theirs[tile] = theirs[tile] + x[tile] + error
        hl.rank_barrier(buffer)


def tuned(r, sizes, troubled):
    """Gives the config that this rank ends with, and the sizes that it has timed."""
    configs = [{"block_sizes": [size]} for size in sizes]
    kernel = ferrion.kernel(add_to_the_right, configs=configs, autotune_progress_bar=False)
    x, buffer = r.each(100), r.share(torch.ones(100))
    arguments, address = (x[r.rank].clone(), buffer, r.right, r.rank == troubled, r.name), buffer.data_ptr()
    with mock.patch.object(GroupSession, "_time", autospec=True, side_effect=GroupSession._time) as timer:
        kernel(*arguments)
    r.meet()
    assert torch.equal(buffer, 1 + x[r.left]) and buffer.data_ptr() == address
    timed = [json.loads(text)["block_sizes"][0] for call in timer.call_args_list for text in call.args[1]]
    outcome = kernel.bind(arguments).config["block_sizes"], timed
    everyones = [None] * r.size
    dist.all_gather_object(everyones, outcome, r.group)
    assert everyones == [outcome] * r.size
    return outcome


@on_ranks(3)
def test_a_candidate_that_fails_on_one_rank_is_dropped_on_all(r):
    """The first candidate must be sound, since the others are compared with it."""
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, FERRION_CACHE_DIR=cache):
        state = torch.get_rng_state()
        (size,), timed = tuned(r, [16, 8, 32, 64], troubled=2)
        assert set(timed) == {16, 64} and size in timed
        assert torch.equal(state, torch.get_rng_state())
        # Only rank 0 has remembered the winner, and that is enough.
        assert tuned(r, [16, 8, 32, 64], troubled=2) == ([size], [])


@on_ranks(2)
def test_when_no_candidate_fits_one_rank_all_raise(r):
    with pytest.raises(exc.RankError, match=r"rank 1 failed .*cannot compile it"):
        tuned(r, [8, 8], troubled=1)


@ferrion.kernel(autotune_effort="quick", autotune_budget_seconds=1, autotune_progress_bar=False)
def searched(buffer, group: hl.ProcessGroupName):
    out = torch.empty_like(buffer)
    buffers = torch.ops.symm_mem.get_remote_tensors(buffer, group)
    for tile in hl.tile(buffer.size(0)):
        hl.rank_barrier(buffer)
        out[tile] = sum(each[tile] for each in buffers)
        hl.rank_barrier(buffer, acquire=False)
    return out


@on_ranks(2)
def test_a_search_ends_with_one_config(r):
    x = r.each(5000)
    buffer = r.share(x[r.rank])
    config, everyones = searched.autotune((buffer, r.name)), [None] * r.size
    dist.all_gather_object(everyones, repr(config), r.group)
    assert everyones == [repr(config)] * r.size
    assert torch.equal(searched(buffer, r.name), x.sum(0))


@ferrion.kernel(configs=[{"block_sizes": [16, 32]}, {"block_sizes": [64, 16]}])
def mirror_of_the_left(x, buffer, left: hl.constexpr, calls, group: hl.ProcessGroupName):
    calls[0] += 1
    out = torch.empty_like(x)
    theirs = torch.ops.symm_mem.get_remote_tensors(buffer, group)[left]
    for tile in hl.tile(x.size(0)):
        buffer[tile] += x[tile]
    for tile in hl.tile(x.size(0)):
        out[tile] = theirs[x.size(0) - 1 - tile.index]
    return out.clone() if left == 0 else out


@on_ranks(2)
def test_candidates_meet_between_their_loops_whatever_follows_on_each_rank(r):
    x, buffer, calls = r.each(100), r.share(torch.zeros(100)), [0]
    arguments = (x[r.rank].clone(), buffer, r.left, calls, r.name)
    with warnings.catch_warnings(), mock.patch.dict(os.environ, FERRION_SKIP_CACHE="1"):
        warnings.simplefilter("error", exc.ConfigsDisagree)
        assert torch.equal(mirror_of_the_left(*arguments), x[r.left].flip(0))
    assert (mirror_of_the_left.bind(arguments).config.origin, calls) == ("search", [1])

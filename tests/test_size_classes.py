"""With dynamic shapes, the config follows the class of the sizes."""

import ferrion
import ferrion.language as hl
import pytest
import torch
from ferrion import _debug
from torch.testing import assert_close


def linear(x, w):
    out = x.new_empty(x.size(0), w.size(0))
    for i, j in hl.tile(out.size()):
        acc = hl.zeros([i, j])
        for k in hl.tile(x.size(1)):
            acc = hl.dot(x[i, k], w[j, k].T, acc=acc)
        out[i, j] = acc
    return out


def column_sums(x):
    out = x.new_empty(x.size(1))
    for j in hl.tile(x.size(1)):
        total = hl.zeros([j])
        for i in hl.tile(x.size(0)):
            total += x[i, j].sum(0)
        out[j] = total
    return out


def test_a_new_class_takes_the_cost_models_config(device):
    kernel = ferrion.kernel(linear, static_shapes=False, autotune_effort="quick", autotune_budget_seconds=0.3)
    w = torch.randint(-2, 3, (512, 512), device=device).float()
    calls = [(w[:rows].clone(), w) for rows in (3, 500, 4, 400)]
    for x, _ in calls:
        assert_close(kernel(x, w), x @ w.T)
    few, many, also_few, also_many = (kernel.binding(args, {}).config_for(args) for args in calls)
    assert (few.origin in ("search", "cache"), many.origin) == (True, "model")
    assert few.block_sizes[0] <= 16 <= many.block_sizes[0]
    assert (also_few, also_many) == (few, many)
    assert _debug.compiled_variants(kernel) == 2


def test_a_given_config_serves_every_class(device):
    kernel = ferrion.kernel(column_sums, static_shapes=False, config={"block_sizes": [64, 16]})
    for rows in (3, 300, 3000):
        x = torch.randint(-2, 3, (rows, 256), device=device).float()
        assert_close(kernel(x), x.sum(0))
    assert [len(binding.executables) for binding in kernel.bindings.values()] == [1]


@pytest.mark.parametrize("static_shapes", [True, False])
@pytest.mark.parametrize(
    ("function", "shapes", "is_split"),
    [
        (column_sums, [(1 << 18, 256)], True),
        (column_sums, [(256, 1 << 18)], False),
        (linear, [(256, 1 << 17), (256, 1 << 17)], True),
        (linear, [(4096, 4096), (4096, 4096)], False),
    ],
)
def test_few_programs_with_long_loops_are_split_untuned(function, shapes, is_split, static_shapes):
    args = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    best = _debug.candidates(ferrion.kernel(function, static_shapes=static_shapes), args, "sm_90")[0]
    assert ("loop_parts" in best) == is_split


def test_explain_gives_the_bound_and_the_distance():
    def text(function, *shapes):
        args = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
        return ferrion.explain(ferrion.kernel(function), args, target="sm_90")

    assert "Bound by arithmetic: 101 MB take 3" in (product := text(linear, (4096, 4096), (4096, 4096)))
    assert "137 GFLOP" in product and "times the bound, limited by its products" in product
    assert "Bound by memory: 134 MB" in (sums := text(column_sums, (1 << 18, 256)))
    assert "Its loops are split into" in sums


def test_helions_flattened_tiles_are_runs_of_neighbours(device):
    def double(x):
        out = torch.empty_like(x)
        for i, j in hl.tile(x.size()):
            out[i, j] = x[i, j] * 2
        return out

    config = {"block_sizes": [256, 8], "flatten_loops": [True], "pid_type": "persistent_blocked"}
    kernel = ferrion.kernel(double, config=config | {"num_sm_multiplier": 16})
    x = torch.randn(9, 2880, device=device)
    assert_close(kernel(x), x * 2)
    used = kernel.bind((x,)).config
    assert (used.block_sizes, used["gpu_sm_multiplier"]) == ([2, 1024], 16)


def test_a_filter_decides_what_a_search_tries(device):
    def tuned(sieve):
        settings = {
            "autotune_effort": "quick",
            "autotune_budget_seconds": 0.3,
            "autotune_config_filter": sieve,
        }
        return ferrion.kernel(column_sums, **settings).autotune([torch.ones(40, 24, device=device)])

    assert tuned(lambda config: {"block_sizes": [8, 2]}).block_sizes == [8, 2]
    with pytest.raises(ferrion.exc.NoConfigFound):
        tuned(lambda config: None)


@pytest.mark.parametrize(("key", "meant"), [("gpu_clustre", "gpu_cluster"), ("loop_prats", "loop_parts")])
def test_a_mistyped_key_gets_the_nearest_name(device, key, meant):
    with pytest.raises(ferrion.exc.InvalidConfig, match=f'Did you mean "{meant}"'):
        ferrion.kernel(column_sums, config={key: 2})(torch.ones(4, 4, device=device))

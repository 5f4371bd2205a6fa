"""What `torch.compile(backend="ferrion")` fuses, what it leaves, and that it behaves as eager mode does."""

import ferrion
import ferrion.graphs
import ferrion.language as hl
import pytest
import torch
import torch.nn.functional as F
from ferrion import _native, exc
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

pytestmark = pytest.mark.usefixtures("quick")


@pytest.fixture
def randn(device):
    return lambda *shape, **options: torch.randn(shape, device=device, **options)


def compiled(function, **options):
    return torch.compile(function, backend="ferrion", fullgraph=True, **options)


def outcome(function, inputs):
    inputs = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
    results = tree_leaves(function(*inputs))
    if terms := [y.float().sin().sum() for y in results if y.requires_grad]:
        sum(terms).backward()
    return results, [y.stride() for y in results], inputs, [x.grad for x in inputs]


def check(function, *inputs, run=None, tolerance=1e-4):
    """Compares results, their layouts, the inputs afterwards and gradients. Gives the report."""
    with ferrion.graphs.report() as report:
        actual = outcome(run or compiled(function), inputs)
    assert_close(actual, outcome(function, inputs), rtol=tolerance, atol=tolerance)
    return report


def test_a_chain_with_views_and_reductions_is_one_launch(randn, engine):
    def chain(x, y):
        rows = F.gelu(x.flatten(1) + y.transpose(1, 2).reshape(7, -1))
        return F.layer_norm(rows, [45]).softmax(1)

    assert len(check(chain, randn(7, 5, 9), randn(7, 9, 5)).launches) == 1


def test_a_product_takes_its_epilogue(randn, engine):
    def layer(x, w, b, residual):
        return F.gelu(F.linear(x, w, b)) + residual

    (launch,) = check(layer, randn(37, 24), randn(40, 24), randn(40), randn(37, 40)).launches
    assert set(launch.operators) == {"aten.addmm", "aten.gelu", "aten.add"}


def test_convolutions_and_attention_take_epilogues(randn):
    report = check(lambda x, w: F.conv2d(x, w).relu(), randn(2, 5, 9, 7), randn(6, 5, 1, 1))
    assert len(report.launches) == 1
    report = check(lambda q, k: F.scaled_dot_product_attention(q, k, k).tanh(), *randn(2, 2, 3, 19, 16))
    assert len(report.launches) == 1


def test_repeated_layers_share_their_kernels(randn):
    def stack(x, *weights):
        for w in weights:
            x = F.rms_norm(x + (x @ w).relu(), [20])
        return x

    few, many = (check(stack, randn(9, 20), *randn(count, 20, 20)) for count in (3, 6))
    assert few.kernels == many.kernels and len(many.launches) == 2 * len(few.launches)


@pytest.mark.parametrize("mask", ["causal", "padding", "learned"])
def test_attention_and_its_gradients(mask, randn, device):
    def attend(q, k, v, bias):
        keep = torch.arange(150, device=device) < torch.tensor([150, 21], device=device).view(2, 1, 1, 1)
        given = {"causal": None, "padding": keep, "learned": bias}[mask]
        return F.scaled_dot_product_attention(q, k, v, given, is_causal=given is None)

    inputs = *randn(3, 2, 2, 150, 8, requires_grad=True), randn(2, 150, 150, requires_grad=True)
    assert not check(attend, *inputs).left


def test_a_row_of_attention_that_is_masked_by_a_huge_number(randn, device):
    mask = torch.zeros(70, 70, device=device)
    mask[3], mask[:, 50:] = 2 * [torch.finfo(mask.dtype).min]

    def plain(q, k, v):
        return ((q @ k.mT / 8**0.5 + mask).softmax(-1) @ v).flatten()

    fused = compiled(lambda *operands: F.scaled_dot_product_attention(*operands, mask).flatten())
    assert not check(plain, *randn(3, 1, 2, 70, 8, requires_grad=True), run=fused).left


def test_attention_inside_another_function(randn, device):
    layer = torch.nn.MultiheadAttention(16, 2, device=device)
    report = check(lambda x: layer(x, x, x, need_weights=False)[0], randn(19, 3, 16, requires_grad=True))
    assert not report.left and "aten.bmm" not in str(report)


def test_attentions_dropout_keeps_the_same_weights_in_both_passes(randn, device):
    q, identity = randn(1, 2, 64, 64), torch.eye(64, device=device).repeat(1, 2, 1, 1).requires_grad_()
    weights = compiled(lambda q, v: F.scaled_dot_product_attention(q / 9, q, v, dropout_p=0.25))(q, identity)
    expected = F.scaled_dot_product_attention(q / 9, q, identity) / 0.75
    assert_close(weights, torch.where(weights == 0, 0, expected))
    assert float((weights == 0).float().mean()) == pytest.approx(0.25, abs=0.03)
    assert_close(torch.autograd.grad(weights, identity, q)[0], weights.mT @ q)


def test_an_unknown_operator_is_left_and_reported(randn):
    def exponential(x):
        return torch.linalg.matrix_exp(x.sin() / 9).sum(0)

    report = check(exponential, randn(5, 5))
    (left,) = report.left
    assert (left.operator, left.reason) == ("aten.linalg_matrix_exp", "Ferrion has no kernel for it")
    assert "matrix_exp" in left.location.text and len(report.launches) == 2
    assert f"test_backend.py:{left.location.line}" in str(report)


def test_one_program_serves_changing_sizes(randn):
    def layer(x, w):
        return (x @ w).softmax(0).sum(1) / x.size(0)

    run, w = compiled(layer, dynamic=True), randn(12, 20)
    with ferrion.graphs.report() as report:
        alone = [check(layer, randn(rows, 12), w, run=run) for rows in (5, 33, 18)]
    assert report.kernels == alone[0].kernels
    check(layer, randn(700, 12), w, run=run)


def test_a_computed_size_of_one_broadcasts(randn):
    def scaled(x):
        return x * x[3::2].cos(), x[3::2].sin()

    check(scaled, randn(4), run=compiled(scaled, dynamic=True))


def test_images_of_changing_sizes(randn):
    def layer(x, w):
        return F.max_pool2d(F.conv2d(x, w, padding=1).relu(), 2).mean((2, 3))

    run, w = compiled(layer, dynamic=True), randn(5, 16, 3, 3)
    for size in (7, 10):
        assert not check(layer, randn(2, 16, 6, size), w, run=run).left


def test_sizes_that_the_data_decides(randn):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        run = compiled(positive := lambda x: (x[x > 0] * 2).cumsum(0))
        for x in (randn(19), -randn(19).abs(), randn(19).abs()):
            check(positive, x, run=run)


def test_inputs_are_changed_in_place(randn, device):
    def update(cache, at, row, total):
        cache[at] = row
        total[1:].add_(total[:-1].clone())
        return cache.sum(0) + total

    check(update, randn(11, 6), torch.tensor([7, -1], device=device), randn(2, 6), randn(6))


def test_an_input_is_written_while_an_earlier_part_gives_a_view_of_it(randn, native):
    def transpose(x):
        flipped = x.t()
        return x.copy_(flipped + torch.linalg.matrix_exp(x[:2, :2] / 9)[0, 0]).sum()

    check(transpose, randn(150, 150), tolerance=1e-3)


def test_narrow_dtypes_are_tested_as_they_are_stored(device):
    def tests(x, small):
        bits = (doubled := x * 2).view(torch.int16)
        return (x * 4).isinf(), torch.nextafter(x, doubled), small > -1, small >> 1, doubled, bits

    inputs = torch.tensor([2e4, 0.1], device=device).half(), torch.tensor([3, 255], device=device).byte()
    results = compiled(tests)(*inputs)
    assert_close(results, tests(*inputs), rtol=0, atol=0)
    assert results[-1].data_ptr() == results[-2].data_ptr()


def test_an_optimisers_step(randn):
    ours = [randn(5, 3), randn(7)]
    theirs = [x.clone() for x in ours]
    optimisers = [torch.optim.AdamW(each, lr=0.1, foreach=True) for each in (ours, theirs)]
    for x, y in zip(ours, theirs, strict=True):
        x.grad = y.grad = torch.randn_like(x)
    with ferrion.graphs.report() as report:
        for step in [torch.compile(optimisers[0].step, backend="ferrion"), optimisers[1].step] * 2:
            step()
    assert_close(ours, theirs)
    assert not report.left and len(report.launches) <= 4


def test_results_and_inputs_alias_as_in_eager_mode(randn):
    def aliases(a, b):
        a.mul_(2)
        made = b + 1
        return a.t(), made, made[1:], b + 1

    x = randn(6, 6)
    ours, theirs = x.clone(), x.clone()
    results = compiled(aliases)(ours, ours[2:])
    assert_close((results, ours), (aliases(theirs, theirs[2:]), theirs))
    storages = [each.untyped_storage().data_ptr() for each in (ours, *results)]
    assert [storages.index(each) for each in storages] == [0, 0, 2, 2, 4]


def test_inputs_may_start_anywhere(randn):
    run, x = compiled(lambda x: x.exp() + 1), randn(70)
    for start in (0, 1, 4, 2):
        assert_close(run(x[start : start + 64]), x[start : start + 64].exp() + 1)


def test_autocast(randn, device):
    def layer(x, w):
        with torch.autocast(device, torch.bfloat16):
            hidden = F.linear(x, w).relu()
            return hidden, F.cross_entropy(hidden, torch.arange(9, device=device))

    check(layer, randn(9, 16, requires_grad=True), randn(24, 16, requires_grad=True), tolerance=0.05)


def test_random_numbers_follow_the_seed_and_the_distribution(randn):
    run = compiled(lambda x: (F.dropout(x, 0.25), torch.randn_like(x), torch.randn_like(x)))
    x = randn(20_000).abs().add(1).requires_grad_()

    def draw(seed):
        torch.manual_seed(seed)
        return run(x)

    dropped, first, second = draw(1)
    assert not torch.equal(run(x)[1], first) and not torch.equal(draw(2)[1], first)
    assert_close(draw(1), (dropped, first, second), rtol=0, atol=0)
    moments = (dropped == 0).float().mean(), first.mean(), first.var(), (first * second).mean()
    assert [float(each) for each in moments] == pytest.approx([0.25, 0, 1, 0], abs=0.04)
    assert_close(torch.autograd.grad(dropped.sum(), x)[0], dropped / x)


def test_wide_random_numbers_have_all_their_bits(device):
    def draw():
        fine = torch.rand(999, dtype=torch.float64, device=device) * 2**40 % 1
        return fine.mean(), (torch.randint(-(2**63), 2**63 - 1, [999], device=device) > 0).float().mean()

    assert [float(each) for each in compiled(draw)()] == pytest.approx([0.5, 0.5], abs=0.1)


def test_a_graph_comes_from_the_disk(randn, native, empty_cache, monkeypatch):
    def layer(x, w):
        return (x @ w).tanh().sum(0)

    first = check(layer, *randn(2, 10, 10))
    torch.compiler.reset()
    monkeypatch.delattr(_native, "fuse_graph")
    assert check(layer, *randn(2, 10, 10)).launches == first.launches


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_the_modes_give_new_results_for_each_call(mode, randn, native, monkeypatch):
    def stack(x, w):
        for _ in range(3):
            x = (x @ w).softmax(1)
        return x

    monkeypatch.setenv("FERRION_AUTOTUNE_BUDGET_SECONDS", "0.2")
    run, w, x = compiled(stack, mode=mode), randn(20, 20), randn(7, 20)
    kept = run(x, w), stack(x, w)
    for _ in range(6):
        assert_close(run(x.normal_(), w), stack(x, w))
    assert_close(*kept)


@torch.library.custom_op("test_backend::longer", mutates_args=())
def longer(x: torch.Tensor) -> torch.Tensor:
    return x.repeat(2)


longer.register_fake(torch.empty_like)


def test_bad_input_is_named(randn, device):
    with pytest.raises(exc.Unsupported, match=r"(?s)longer` gave torch.float32 \[6\].*longer\(x\) \+ 1"):
        compiled(lambda x: longer(x) + 1)(randn(3))
    with pytest.raises(Exception, match="there is no mode 'fast'"):
        compiled(torch.sin, mode="fast")(randn(3))
    wrong = ferrion.kernel(accumulate.fn, config={"block_sizes": [3, 8]})
    with pytest.raises(exc.InvalidConfig, match=r"(?s)`accumulate`.* cannot be compiled.*wrong\(x, x \+ 1\)"):
        compiled(lambda x: wrong(x, x + 1))(randn(4, 3))
    if device == "cpu":
        with pytest.raises(exc.Base) as raised:
            compiled(lambda x, at: x[at] + 1)(randn(4, 3), torch.tensor([1, 4]))
        assert "x[at] + 1" in str(raised.value)


@ferrion.kernel(autotune_effort="none")
def row_norms(x):
    out = torch.empty_like(x)
    for rows in hl.tile(x.size(0)):
        row = x[rows, :]
        out[rows, :] = row * torch.rsqrt((row * row).sum(1, keepdim=True))
    return out


@ferrion.kernel(config={"block_sizes": [4, 8]})
def accumulate(total, x):
    for tile in hl.tile(x.size()):
        total[tile] += x[tile]


def test_a_users_kernel_is_fused_with_its_neighbours(randn):
    def around(norms):
        return lambda x, y: norms(x * 2 + 1).relu() + y

    (launch,) = check(around(F.normalize), *randn(2, 13, 21), run=compiled(around(row_norms))).launches
    assert set(launch.operators) == {"aten.mul", "aten.add", "row_norms", "aten.relu"}
    inputs = randn(2, 13, 21, requires_grad=True)
    with ferrion.graphs.report() as report:
        assert_close(compiled(around(row_norms))(*inputs), around(F.normalize)(*inputs))
    assert not report.left


def test_a_users_kernel_writes_its_argument_without_a_copy(randn):
    def twice(add):
        def run(total, x):
            add(total, x.sin())
            add(own := x.cos(), x)
            return own + total

        return run

    report = check(twice(torch.Tensor.add_), *randn(2, 13, 21), run=compiled(twice(accumulate)))
    assert not report.left and not any("aten.clone" in launch.operators for launch in report.launches)


def test_a_users_kernel_writes_a_view_or_an_input_that_is_read_first(randn):
    def twice(add):
        def run(total, other, x):
            before = total * 2
            add(total, x)
            add(other[1:], x[1:])
            return before + total

        return run

    check(twice(torch.Tensor.add_), *randn(3, 13, 21), run=compiled(twice(accumulate)))

"""The kernels that reverse and forward mode derive: their results, and the forms that make them fast."""

import contextlib
import functools
import re

import ferrion
import ferrion.language as hl
import pytest
import torch
import torch.nn.functional as F
from ferrion import _debug, exc
from ferrion._autograd import loop
from torch.autograd import forward_ad

CASES = {}


def case(reference, *shapes, **settings):
    """A shape stands for a normal tensor that needs a gradient, and a function makes any other argument."""

    def register(function):
        CASES[function.__name__] = function, reference, shapes, settings
        return function

    return register


def labels(count, limit):
    return lambda: torch.randint(limit, (count,))


def attend(q, k, v, keep=None, sink=None):
    scores = q @ k.mT * 0.25
    scores = (
        scores if keep is None else scores.masked_fill(~keep(*scores.shape[-2:]).to(q.device), -torch.inf)
    )
    if sink is not None:
        scores = torch.cat([scores, sink[:, None, None].expand(-1, q.size(1), 1)], -1)
    return scores.softmax(-1)[..., : v.size(-2)] @ v


def lower(rows, columns):
    return torch.ones(rows, columns, dtype=torch.bool).tril()


@case(lambda x, w, b: F.gelu(x @ w.T + b, approximate="tanh"), (37, 35), (19, 35), (19,))
def linear_gelu(x, w, bias):
    out = torch.empty([x.size(0), w.size(0)], dtype=x.dtype, device=x.device)
    for i, j in hl.tile(out.size()):
        acc = hl.zeros([i, j], dtype=x.dtype)
        for k in hl.tile(x.size(1)):
            acc = torch.addmm(acc, x[i, k], w[j, k].T)
        out[i, j] = F.gelu(acc + bias[None, j], approximate="tanh")
    return out


@case(torch.bmm, (3, 37, 40), (3, 40, 21))
def batched_product(a, b):
    out = torch.empty([a.size(0), a.size(1), b.size(2)], dtype=a.dtype, device=a.device)
    for n, i, j in hl.tile(out.size()):
        acc = hl.zeros([n, i, j], dtype=a.dtype)
        for k in hl.tile(a.size(2)):
            acc = torch.baddbmm(acc, a[n, i, k], b[n, k, j])
        out[n, i, j] = acc
    return out


@case(lambda x, w, b: F.layer_norm(x, w.shape, w, b, 0.0), (37, 130), (130,), (130,))
def layer_norm(x, scale, shift):
    out = torch.empty_like(x)
    for r in hl.tile(x.size(0)):
        centred = x[r, :] - x[r, :].mean(1, keepdim=True)
        inverse = torch.rsqrt((centred * centred).mean(1, keepdim=True))
        out[r, :] = centred * inverse * scale[None, :] + shift[None, :]
    return out


@case(lambda x, w: F.rms_norm(x, w.shape, w, 0.0), (70, 45), (45,))
def two_pass_norm(x, scale):
    out = torch.empty_like(x)
    for r in hl.tile(x.size(0)):
        squares = hl.zeros([r], dtype=x.dtype)
        for c in hl.tile(x.size(1)):
            squares = squares + (x[r, c] * x[r, c]).sum(1)
        inverse = torch.rsqrt(squares / x.size(1))
        for c in hl.tile(x.size(1)):
            out[r, c] = x[r, c] * inverse[:, None] * scale[None, c]
    return out


@case(lambda x: x.softmax(1), (9, 130))
def softmax(x):
    out = torch.empty_like(x)
    for r in hl.tile(x.size(0)):
        weights = torch.exp(x[r, :] - x[r, :].amax(1, keepdim=True))
        out[r, :] = weights / weights.sum(1, keepdim=True)
    return out


@case(lambda z, y: F.cross_entropy(z, y, reduction="none"), (21, 70), labels(21, 70))
def cross_entropy(logits, targets):
    rows, classes = logits.size()
    loss, flat = torch.empty([rows], dtype=logits.dtype, device=logits.device), logits.view(-1)
    for r in hl.tile(rows):
        peak = hl.full([r], float("-inf"), dtype=logits.dtype)
        total = hl.zeros([r], dtype=logits.dtype)
        for c in hl.tile(classes):
            higher = torch.maximum(peak, logits[r, c].amax(1))
            total = total * torch.exp(peak - higher) + torch.exp(logits[r, c] - higher[:, None]).sum(1)
            peak = higher
        loss[r] = peak + torch.log(total) - flat[r.index * classes + targets[r]]
    return loss


def online_softmax(state, scores, values):
    peak, total, acc = state
    higher = torch.maximum(peak, scores.amax(1))
    weights, decay = torch.exp(scores - higher[:, None]), torch.exp(peak - higher)
    acc = hl.dot(weights.to(values.dtype), values, acc=acc * decay[:, None])
    return higher, total * decay + weights.sum(1), acc


def no_keys(rows, like):
    dtype = torch.promote_types(like.dtype, torch.float32)
    peak = hl.full([rows], -1e30, dtype=dtype)
    return peak, hl.zeros([rows], dtype=dtype), hl.zeros([rows, like.size(2)], dtype=dtype)


QKV = [(2, 41, 16)] * 3


@case(functools.partial(attend, keep=lower), *QKV)
def causal_attention(q, k, v):
    out = torch.empty_like(q)
    for h, i in hl.tile(q.shape[:2], block_size=[1, None]):
        peak, total, acc = no_keys(i, v)
        queries = q[h.begin, i, :]
        for j in hl.tile(i.end):
            scores = hl.dot(queries, k[h.begin, j, :].T) * 0.25
            scores = torch.where(i.index[:, None] >= j.index[None, :], scores, float("-inf"))
            peak, total, acc = online_softmax((peak, total, acc), scores, v[h.begin, j, :])
        out[h.begin, i, :] = (acc / total[:, None]).to(out.dtype)
    return out


@case(
    lambda q, k, v: attend(
        q, *(t.repeat_interleave(2, 0) for t in (k, v)), lambda *size: lower(*size).triu(-5)
    ),
    (4, 41, 16),
    *QKV[:2],
)
def grouped_window_attention(q, k, v):
    out = torch.empty_like(q)
    for h, i in hl.tile(q.shape[:2], block_size=[1, None]):
        peak, total, acc = no_keys(i, v)
        for j in hl.tile(max(i.begin - 5, 0), i.end):
            scores = hl.dot(q[h.begin, i, :], k[h.begin // 2, j, :].T) * 0.25
            gap = i.index[:, None] - j.index[None, :]
            scores = torch.where((gap >= 0) & (gap <= 5), scores, float("-inf"))
            peak, total, acc = online_softmax((peak, total, acc), scores, v[h.begin // 2, j, :])
        out[h.begin, i, :] = acc / total[:, None]
    return out


@case(lambda q, k, v, sink: attend(q, k, v, sink=sink), *QKV, (2,))
def attention_with_sink(q, k, v, sink):
    out = torch.empty_like(q)
    for h, i in hl.tile(q.shape[:2], block_size=[1, None]):
        peak, total, acc = no_keys(i, v)
        peak, total = total + sink[h.begin], total + 1
        for j in hl.tile(k.size(1)):
            scores = hl.dot(q[h.begin, i, :], k[h.begin, j, :].T) * 0.25
            peak, total, acc = online_softmax((peak, total, acc), scores, v[h.begin, j, :])
        out[h.begin, i, :] = acc / total[:, None]
    return out


def tied(x):
    return x.round().detach() + (x - x.detach())


@case(lambda x: (tied(x) - tied(x).amax(1, True)).exp().sum(1), (9, 70))
def raw_total_with_ties(x):
    out = torch.empty([x.size(0)], dtype=x.dtype, device=x.device)
    for r in hl.tile(x.size(0)):
        peak = hl.full([r], float("-inf"), dtype=x.dtype)
        total = hl.zeros([r], dtype=x.dtype)
        for c in hl.tile(x.size(1)):
            z = tied(x[r, c])
            higher = torch.maximum(peak, z.amax(1))
            total = total * torch.exp(peak - higher) + torch.exp(z - higher[:, None]).sum(1)
            peak = higher
        out[r] = total
    return out


@case(lambda x: torch.maximum(tied(x)[:, 0] * 2, tied(x).amax(1)) + tied(x).amin(1), (9, 37))
def extrema_with_ties(x):
    out, size = x.new_empty(x.size(0)), hl.register_block_size(4, 8)
    for r in hl.tile(x.size(0)):
        peak, lows = tied(x[r, 0]) * 2, hl.full([r, size], 9.0, dtype=x.dtype)
        for c in hl.tile(x.size(1), block_size=8):
            peak = torch.maximum(peak, tied(x[r, c]).amax(1))
        for c in hl.tile(x.size(1), block_size=size):
            lows = torch.minimum(lows, tied(x[r, c]))
        out[r] = peak + lows.amin(1)
    return out


def best_of_tiles(x, step, size: hl.constexpr):
    out = x.new_empty(x.size(0))
    for r in hl.tile(x.size(0)):
        best = tied(x[r, 0]) * 2
        for c in hl.tile(x.size(1), block_size=size):
            best = step(best, tied(x[r, c]))
        out[r] = best
    return out


EXTREMA = {
    "where": lambda best, v: torch.where((top := v.amax(1)) > best, top, best),
    "where_or_equal": lambda best, v: torch.where(best < (low := v.amin(1)), best, low),
    "first": lambda best, v: torch.maximum(best, v.max(1).values),
    "first_by_where": lambda best, v: torch.where((top := v.max(1).values) >= best, top, best),
    "stack": lambda best, v: torch.stack([best, v.amax(1)]).amax(0),
}


@pytest.mark.parametrize("name", EXTREMA)
@pytest.mark.parametrize("size", [4, 16])
def test_no_block_size_decides_the_shares_of_a_tie(name, size, device, interpreter):
    x, along = torch.randn(2, 9, 37, dtype=torch.float64, device=device)
    step, is_tuned = EXTREMA[name], name == "stack"
    kernel = ferrion.kernel(best_of_tiles, config={"block_sizes": [4, size][: 1 + is_tuned]})
    kernel = functools.partial(kernel, step=step, size=None if is_tuned else size)
    found = [
        (gradients(function, [x.clone().requires_grad_()]), torch.func.jvp(function, (x,), (along,)))
        for function in (kernel, lambda x: step(tied(x[:, 0]) * 2, tied(x)))
    ]
    torch.testing.assert_close(*found)


def decay_until_large(row):
    total = row[0] * 0
    for at in range(row.size(0)):
        if row[at] > 1:
            break
        if row[at] < -0.5:
            continue
        total = total * 0.9 + row[at] ** 2
    return total


@case(lambda x: torch.stack([*map(decay_until_large, x)]), (6, 8))
def jumps_in_a_helper(x):
    out = x.new_empty(x.size(0))
    for r in hl.grid(x.size(0)):
        out[r] = decay_until_large(x[r, :])
    return out


@case(lambda q, k, v: (q @ k.mT).tril() @ v, (2, 48, 8), (2, 48, 8), (2, 48, 40))
def linear_attention(q, k, v):
    out = torch.empty_like(v)
    for h, c in hl.tile([q.size(0), v.size(2)], block_size=[1, None]):
        state = hl.zeros([q.size(2), c], dtype=q.dtype)
        for chunk in hl.grid(q.size(1) // 16):
            rows = chunk * 16 + hl.arange(16)
            queries, keys, values = q[h.begin, rows, :], k[h.begin, rows, :], v[h.begin, rows, c]
            out[h.begin, rows, c] = (queries @ keys.T).tril() @ values + queries @ state
            state = hl.dot(keys.T, values, acc=state)
    return out


def recur(x, w):
    states = [torch.zeros_like(x[0])]
    for step in x:
        states.append(torch.tanh(states[-1] @ w * 0.3 + step))
    return torch.stack(states[1:])


@case(recur, (7, 37, 8), (8, 8))
def recurrent(x, w):
    out = torch.empty_like(x)
    for b in hl.tile(x.size(1)):
        state = hl.zeros([b, x.size(2)], dtype=x.dtype)
        for t in range(x.size(0)):
            state = torch.tanh(state @ w[:, :] * 0.3 + x[t, b, :])
            out[t, b, :] = state
    return out


def iterate(x, turns):
    return functools.reduce(lambda y, _: y + 0.01 * torch.sin(y * x), range(int(turns)), x)


@case(lambda x: iterate(x, 30), (37,))
def long_loop(x):
    out = torch.empty_like(x)
    for t in hl.tile(x.size(0)):
        y = x[t]
        for _ in hl.grid(30):
            y = y + 0.01 * torch.sin(y * x[t])
        out[t] = y
    return out


@case(lambda x, n: torch.stack([*map(iterate, x, n)]), (3, 5), lambda: torch.tensor([0, 37, 1030]))
def loop_of_loaded_length(x, turns):
    out = torch.empty_like(x)
    for r in hl.grid(x.size(0)):
        y, done = x[r, :], hl.zeros([], dtype=torch.int64)
        while done < turns[r]:
            y, done = y + 0.01 * torch.sin(y * x[r, :]), done + 1
        out[r, :] = y
    return out


@case(lambda w, at: w[at], (11, 37), labels(70, 11))
def embedding(weight, tokens):
    out = torch.empty([tokens.size(0), weight.size(1)], dtype=weight.dtype, device=weight.device)
    for t, c in hl.tile(out.size()):
        out[t, c] = weight[tokens[t], c]
    return out


@case(lambda x, at: x.new_zeros(5, 9).index_add(0, at, x * x), (70, 9), labels(70, 5))
def segment_sums(x, segments):
    out = torch.zeros([5, x.size(1)], dtype=x.dtype, device=x.device)
    for t in hl.tile(x.size(0)):
        hl.atomic_add(out, [segments[t], slice(None)], x[t, :] * x[t, :])
    return out


@case(
    lambda x, at: torch.stack([part.exp().sum() for part in x.split(at.diff().tolist())]),
    (80,),
    lambda: torch.tensor([0, 3, 3, 60, 80]),
)
def jagged_sums(x, offsets):
    out = torch.empty([offsets.size(0) - 1], dtype=x.dtype, device=x.device)
    for r in hl.tile(out.size(0)):
        starts, total = offsets[r], hl.zeros([r], dtype=x.dtype)
        for c in hl.jagged_tile(offsets[r.index + 1] - starts):
            total = total + x[starts[:, None] + c.index[None, :]].exp().sum(1)
        out[r] = total
    return out


@case(lambda x, w: F.conv1d(x, w[:, None], padding=2, groups=5)[..., :-2].sin(), (2, 5, 70), (5, 3))
def stencil(x, w):
    out = torch.empty_like(x)
    for b, c, t in hl.tile(x.size(), block_size=[1, None, None]):
        acc = hl.zeros([c, t], dtype=x.dtype)
        for tap in hl.static_range(3):
            at = t.index + (tap - 2)
            acc = acc + hl.load(x, [b.begin, c, at], extra_mask=(at >= 0)[None, :]) * w[c, tap][:, None]
        out[b.begin, c, t] = acc.sin()
    return out


@case(lambda x, w: F.conv1d(x.T, w.permute(2, 1, 0), dilation=2).T[1:].sin(), (37, 6), (3, 6, 7))
def convolution(x, w):
    out = x.new_empty(x.size(0) - 4, w.size(2))
    for t, o in hl.tile([1, 0], out.size()):
        acc = hl.zeros([t, o], dtype=x.dtype)
        for tap in range(w.size(0)):
            acc = hl.dot(x[t.index + 2 * tap, :], w[tap, :, o], acc=acc)
        out[t, o] = acc.sin()
    return out[1:]


@case(
    lambda a, b, at: torch.linalg.solve_triangular(a, b.sin(), upper=False, unitriangular=True),
    (5, 5),
    (5, 21),
    lambda: torch.tensor([0, 7, 7, 21]),
)
def in_place_between_unknown_bounds(a, b, offsets):
    y = b.clone()
    for part in hl.grid(offsets.size(0) - 1):
        for c in hl.tile(offsets[part], offsets[part + 1]):
            for i in range(a.size(0)):
                y[i, c] = y[i, c].sin()
                for j in range(i):
                    y[i, c] -= a[i, j] * y[j, c]
    return y


@case(lambda x: x.sin().cumprod(1).exp(), (37, 6))
def in_place(x):
    y = x.clone()
    for r in hl.tile(y.size(0)):
        y[r, :] = y[r, :].sin()
        for c in range(1, y.size(1)):
            y[r, c] = y[r, c] * y[r, c - 1]
    for r, c in hl.tile(y.size()):
        y[r, c] = y[r, c].exp()
    return y


@case(lambda x, y: (x[:, None] * y, x.sin(), x.cos()), (37,), (40,))
def stores_that_repeat(x, y):
    out = torch.empty([x.size(0), y.size(0)], dtype=x.dtype, device=x.device)
    always, first = torch.empty_like(x), torch.empty_like(x)
    for i, j in hl.tile(out.size()):
        out[i, j] = x[i][:, None] * y[j][None, :]
        always[i] = x[i].sin()
        if j.begin == 0:
            first[i] = x[i].cos()
    return out, always, first


@case(lambda x, w: torch.where(x.sum(1, True) > 0, x * w, x.exp()), (9, 7), (7,))
def branches(x, w):
    out = torch.empty_like(x)
    for r in hl.grid(x.size(0)):
        row = x[r, :]
        if row.sum() > 0:  # noqa: SIM108
            row = row * w[:]
        else:
            row = row.exp()
        out[r, :] = row
    return out


def decayed(a, b):
    return functools.reduce(lambda h, at: [*h, a[:, at] * h[-1] + b[:, at]], range(1, a.size(1)), [b[:, 0]])


@case(lambda a, b: torch.stack(decayed(a, b), 1), (9, 11), (9, 11))
def scan_of_pairs(a, b):
    out = torch.empty_like(a)
    for r in hl.tile(a.size(0)):
        _, states = hl.associative_scan(
            lambda left, right: (left[0] * right[0], left[1] * right[0] + right[1]), (a[r, :], b[r, :]), 1
        )
        out[r, :] = states
    return out


def moved(x):
    halves = torch.cat([-x[:, 20:], x[:, :20]], 1)
    return halves.flip(1).roll(3, 1) * x.sort(1)[0] + x.topk(3, 1)[0].prod(1, keepdim=True)


@case(moved, (5, 40))
def lanes_that_move(x):
    out = torch.empty_like(x)
    for r in hl.tile(x.size(0)):
        out[r, :] = moved(x[r, :])
    return out


@case(lambda x: x.prod(1) + x.cummax(1)[0][:, -1], (5, 11))
def reductions_by_functions(x):
    out = x.new_empty(x.size(0))
    for r in hl.tile(x.size(0)):
        greatest = hl.reduce(lambda a, b: torch.where(a > b, a, b), x[r, :], 1, other=float("-inf"))
        out[r] = x[r, :].prod(1) + greatest
    return out


def arguments(name, device, dtype=torch.float64):
    made = [each() if callable(each) else torch.randn(each, dtype=dtype) for each in CASES[name][2]]
    return [each.to(device).requires_grad_(each.is_floating_point()) for each in made]


def gradients(function, args):
    results = function(*args)
    results = [results] if torch.is_tensor(results) else results
    seeds = [torch.randn(each.shape, generator=torch.Generator().manual_seed(1)).to(each) for each in results]
    return torch.autograd.grad(results, [each for each in args if each.requires_grad], seeds)


def kernel_of(name, **settings):
    return ferrion.kernel(CASES[name][0], autotune_effort="none", **settings)


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.fixture
def derived(monkeypatch):
    """The text of each derived kernel that runs."""
    texts, run = [], loop.Loop.run

    def noting(self, *args):
        if "_grad" in self.name:
            texts.append(self.kernel.whole_text())
        run(self, *args)

    monkeypatch.setattr(loop.Loop, "run", noting)
    return texts


@pytest.fixture
def interpreter(device):
    with _debug.engine("interpreter" if device == "cpu" else "native"):
        yield


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("static_shapes", [True, False])
def test_gradients_are_pytorchs(name, static_shapes, device, interpreter):
    args = arguments(name, device)
    found = gradients(kernel_of(name, static_shapes=static_shapes), args)
    torch.testing.assert_close(found, gradients(CASES[name][1], args))


@pytest.mark.parametrize("name", CASES)
def test_tangents_are_pytorchs(name, device, interpreter):
    with forward_ad.dual_level():
        args = [
            forward_ad.make_dual(each.detach(), torch.randn_like(each)) if each.requires_grad else each
            for each in arguments(name, device)
        ]
        results = [function(*args) for function in (kernel_of(name), CASES[name][1])]
        results = [[each] if torch.is_tensor(each) else each for each in results]
        torch.testing.assert_close(*([forward_ad.unpack_dual(it).tangent for it in each] for each in results))


@pytest.mark.parametrize("name", ["embedding", "jagged_sums", "cross_entropy", "long_loop"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_deterministic_gradients_add_no_floats_by_atomics(name, dtype, device, interpreter, derived):
    args = arguments(name, device, dtype)
    with deterministic():
        found = gradients(kernel_of(name), args)
    expected = gradients(CASES[name][1], [it.double() if it.requires_grad else it for it in args])
    torch.testing.assert_close(found, [each.to(dtype) for each in expected])
    assert derived and not any(re.search(r": f\d+\S.* = atomic", text) for text in derived)


@pytest.mark.parametrize("name", ["linear_gelu", "layer_norm", "causal_attention", "embedding"])
def test_gradients_on_each_engine(name, device, engine):
    args = arguments(name, device, torch.float32)
    expected = gradients(CASES[name][1], [it.double() if it.requires_grad else it for it in args])
    found = gradients(kernel_of(name, dot_precision="ieee"), args)
    torch.testing.assert_close(found, [each.float() for each in expected], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["linear_gelu", "layer_norm", "causal_attention", "recurrent", "embedding"])
def test_second_derivatives_are_pytorchs(name, device, interpreter):
    def second(function):
        def first(*args):
            wanted = [each for each in args if each.requires_grad]
            return torch.autograd.grad(function(*args).sin().sum(), wanted, create_graph=True)

        return gradients(first, args)

    args = arguments(name, device)
    torch.testing.assert_close(second(kernel_of(name)), second(CASES[name][1]))


def count(operation, text):
    return len(re.findall(rf"\b{operation}\b", text))


def test_a_product_gives_two_products_that_own_their_results(device, interpreter, derived):
    gradients(kernel_of("batched_product"), arguments("batched_product", device, torch.float32))
    assert [(count("dot", text), count("atomic", text)) for text in derived] == [(1, 0), (1, 0)]


@pytest.mark.parametrize("name", ["stencil", "convolution"])
def test_shifted_reads_are_gathered_without_atomics(name, device, interpreter, derived):
    gradients(kernel_of(name), arguments(name, device, torch.float32))
    assert derived and not any(count("atomic", text) for text in derived)


@pytest.mark.parametrize("static_shapes", [True, False])
def test_a_norm_reads_its_seed_in_one_kernel_with_two_row_sums(static_shapes, device, interpreter, derived):
    kernel = kernel_of("layer_norm", static_shapes=static_shapes)
    gradients(kernel, arguments("layer_norm", device, torch.float32))
    assert [count("dim 1 add", text) for text in derived if "out_seed" in text] == [2]


def test_attention_saves_only_statistics_of_rows(device, interpreter):
    saved, args = [], arguments("causal_attention", device, torch.float32)
    with torch.autograd.graph.saved_tensors_hooks(lambda it: saved.append(it) or it, lambda it: it):
        out = kernel_of("causal_attention")(*args)
    given = {each.data_ptr() for each in (*args, out)}
    elements = sum(each.numel() for each in saved if each.data_ptr() not in given)
    assert 0 < elements < 3 * out[..., 0].numel()


def through_bits(x, out):
    for t in hl.tile(x.size(0)):
        out[t] = (x[t].view(torch.int32) >> 1).view(torch.float32)


def greatest_by_atomic(x, out):
    for t in hl.tile(x.size(0)):
        hl.atomic_max(out, [t], x[t])


@pytest.mark.parametrize("function", [through_bits, greatest_by_atomic])
def test_what_has_no_derivative_is_refused_at_its_line(function, device, interpreter):
    x, out = torch.randn(9, device=device, requires_grad=True), torch.zeros(9, device=device)
    ferrion.kernel(function, autotune_effort="none")(x, out)
    with pytest.raises(exc.NoDerivative, match="detach") as error:
        out.sum().backward()
    assert error.value.location.line == function.__code__.co_firstlineno + 2

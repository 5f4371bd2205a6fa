"""PyTorch's functions on blocks give what they give on tensors: values, dtypes, NaN and infinities."""

import itertools
import math
import random

import pytest
import torch
from eager import DEVICE, LAYOUTS, check
from ferrion import _debug, _native, exc

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64, torch.bool]
EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.5, -3.0, 0.1, 0.999, 1e-4, 7.0, -30.0, 100.0]
EDGES += [math.inf, -math.inf, math.nan]


@pytest.fixture(autouse=True)
def _interpreted():
    """These tables test what is traced. The last test of this file takes them through the back ends."""
    with _debug.engine("interpreter" if DEVICE == "cpu" else "native"):
        yield


def edges(dtype):
    if dtype.is_floating_point:
        return torch.tensor(EDGES, dtype=dtype)
    return torch.tensor([0, 1, -1, 2, -3, 7, 12, -100, 127]).to(dtype)


def calls(names, form):
    return ";".join(form.format(name) for name in names.split()) + ";"


UNARY = calls(
    """abs absolute acos arccos acosh asin asinh atan atanh bitwise_not ceil cos cosh deg2rad erf erfc
    erfinv exp exp2 expm1 fix floor frac frexp isfinite isinf isnan isneginf isposinf isreal lgamma log log10
    log1p log2 logical_not logit nan_to_num neg positive rad2deg reciprocal relu round rsqrt sgn sigmoid sign
    signbit sin sinh sqrt square tan tanh trunc digamma""",
    "torch.{0}(x);x.{0}()",
)
UNARY += calls("entr erfcx expit gammaln i0e i1e log_ndtr ndtr ndtri", "S.{}(x)")
UNARY += calls("celu elu hardshrink hardsigmoid hardtanh leaky_relu logsigmoid relu relu6 selu", "F.{}(x)")
UNARY += calls("rrelu softplus softshrink tanhshrink silu mish hardswish", "F.{}(x)")
UNARY += """
    -x; +x; abs(x); ~x; x ** 2; x ** 3; x ** 0; x ** -1; x ** -2; x.abs() ** 0.5; x.abs() ** -0.5; x ** 1.7
    2 ** x.abs(); x + 1; 1 - x; x * 0.3; x / 3; 3 / x; x // 2; x % 3; x % -2.5; x // 0.25; x << 2; x >> 1
    x & 5; x | True; x > 0.1; x == 0.1; x <= 1; x.clamp(1, 3); x.clamp(min=0.5); x.clip(max=1); x.clamp_min(1)
    x.clamp_max(0); x.clamp(2, 1); torch.nan_to_num(x, 1.0, 2.0, neginf=-3.0); torch.logit(x, 0.25)
    torch.where(x > 0, x, 0); torch.where(x > 0, 1, 2); torch.where(x > 0, 1.5, x); x.masked_fill(x > 0, 3)
    F.threshold(x, 1, 7); F.leaky_relu(x, 0.2); F.elu(x, alpha=0.3); F.celu(x, 2.0)
    F.softplus(x, beta=2, threshold=3); F.softsign(x / 2); F.hardtanh(x, 1, 3); F.softshrink(x, 1.0)
    F.hardshrink(x, lambd=1.0); F.gelu(x, approximate="tanh"); x.float(); x.double(); x.half(); x.bool()
    x.to(dtype=torch.bfloat16); x.to("cpu", torch.float32); x.clone().add_(1).mul_(2)
    F.relu(x.clone(), inplace=True); x.clone().fill_(2); x.clone().zero_(); torch.full_like(x, 3)
    torch.ones_like(x, dtype=torch.int16); torch.ops.aten.abs.default(x)
"""
SMOOTH = """
    F.gelu(x); torch.sinc(x); torch.i0(x); S.i1(x); torch.round(x, decimals=1)
    torch.round(x * 9, decimals=-1); torch.polygamma(1, x.abs()); x.polygamma(2)
    S.zeta(x.abs() + 1.5, y.abs()); torch.mvlgamma(x.abs() + 2, 3); torch.igamma(x.abs(), y.abs())
    torch.igammac(x.abs() * 5, y.abs() * 5); torch.digamma(x); torch.erfinv(x / 9); S.ndtri(torch.exp(-x * x))
    S.i0e(x * 9); S.log_ndtr(x * 9); F.glu(x.reshape(-1, 4)); torch.lerp(x, y, 0.3); torch.lerp(x, y, y)
    torch.addcdiv(x, x, y, value=2); F.prelu(x.reshape(-1, 4), y.flatten()[:4]); torch.ldexp(x, y)
"""
BINARY = calls(
    """add atan2 bitwise_and bitwise_or bitwise_xor copysign div eq fmax fmin gcd ge gt heaviside hypot
    isclose le logaddexp logaddexp2 logical_and logical_or logical_xor lt max maximum min minimum mul
    ne nextafter sub true_divide xlogy""",
    "torch.{0}(x, y);x.{0}(y)",
)
BINARY += """
    S.xlog1py(x, y); torch.add(x, y, alpha=2); x.sub(y, alpha=3); torch.rsub(x, y); x.clamp(y, y + 1)
    torch.addcmul(x, x, y, value=2); x.where(x > y, y); x.type_as(x * y); torch.mul(input=x, other=y)
"""
DIVISIONS = """
    x // y; x % y; torch.fmod(x, y); torch.div(x, y, rounding_mode="trunc"); x.div(y, rounding_mode="floor")
"""


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_functions_of_one_block(dtype):
    check(UNARY, edges(dtype), partial=True)
    # PyTorch's releases disagree on the angle of -0.
    check("torch.angle(x); x.angle()", edges(dtype) + 0)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_functions_of_two_blocks(dtype):
    x, y = torch.broadcast_tensors(edges(dtype)[:, None], edges(dtype))
    check(BINARY, x, y, partial=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_divisions_and_powers_of_floats(dtype):
    check(DIVISIONS + "x ** y; torch.float_power(x, y)", edges(dtype)[:, None], edges(dtype))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.int64], ids=str)
def test_divisions_powers_and_shifts_of_integers(dtype):
    check(DIVISIONS + "x ** y; x << (y & 7); x >> (y & 7)", edges(dtype)[:, None], edges(dtype)[1:])
    check("torch.lcm(x, y)", edges(dtype)[:, None].abs() % 9, edges(dtype).abs() % 9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_special_functions(dtype):
    check(SMOOTH, (torch.randn(64, dtype=dtype) * 2), torch.randn(64, dtype=dtype) * 2)


def test_bessel_functions():
    names = calls("bessel_j0 bessel_j1 bessel_y0 bessel_y1 spherical_bessel_j0", "S.{}(x)")
    names += calls("k0 k1", "S.modified_bessel_{0}(x); S.scaled_modified_bessel_{0}(x)")
    check(names, torch.cat([torch.linspace(-3, 40, 173), torch.tensor([0, 1e-6, math.nan])]))


def test_conversions_to_and_from_bare_exponents():
    x = torch.cat([edges(torch.float32), torch.tensor([1.5, 1.49, 3e38, 2.0**-127, 1.6 * 2.0**-127])])
    check("x.to(torch.float8_e8m0fnu).view(torch.uint8)", x)
    check("x.view(torch.float8_e8m0fnu).float().log2()", torch.arange(256).byte())


def test_incomplete_gamma_of_large_arguments():
    a = torch.tensor([[500.0], [2999.0], [3001.0], [1e6]])
    check("torch.igamma(x, y); torch.igammac(x, y)", a, a + a.sqrt() * torch.linspace(-4, 4, 9))


def test_promotion_of_every_pair_of_dtypes():
    expressions = "x + y; x * y[1]; x[1] * y[1]; x / y; x < y; torch.where(x > y, x, y); torch.stack([x, y])"
    for first, second in itertools.permutations(FLOATS + INTEGERS, 2):
        check(expressions, torch.tensor([3, 1, 4]).to(first), torch.tensor([2, 7, 1]).to(second))


REDUCTIONS = calls(
    "sum prod amax amin mean any all argmax argmin max min nansum nanmean logsumexp median nanmedian",
    "torch.{0}(x, 1);x.{0}(dim=-1, keepdim=True);torch.{0}(x, 0)",
)
REDUCTIONS += calls(
    "cumsum cumprod cummax cummin logcumsumexp softmax log_softmax", "torch.{0}(x, 1);x.{0}(0)"
)
REDUCTIONS += calls("sum amax amin max min mean any all count_nonzero", "(x + 1).{}()")
REDUCTIONS += """
    (x + 1).sum((0, 1)); x.sum(axis=1, keepdims=True); x.sum(1, dtype=torch.float64); (x - 99).amax(1)
    (x - 99).argmax(1); (x + 1).prod(1); (x + 1).mean([0, 1], True); torch.aminmax(x, dim=1)
    x.count_nonzero(1); x.var(1); x.var(); x.std(1, False); x.var(1, correction=2)
    F.softmax(x, -1, dtype=torch.float64); F.softmin(x, dim=1); F.log_softmax(x, dim=1); x.logsumexp((0, 1))
    x.norm(dim=1); (x + 1).norm(1, 1); torch.norm(x, inf, 1); torch.linalg.vector_norm(x, 3, dim=1)
    torch.linalg.vector_norm(x + 1, 0, -1); torch.linalg.norm(x); F.normalize(x, dim=1); x.sort(stable=True)
    x.sort(dim=0, descending=True, stable=True); x.argsort(dim=1, stable=True); x.msort(); x.topk(3).values
    x.topk(10, largest=False).values; x.topk(2, 0).values; x.kthvalue(4).values; x.flip(1); x.flip(0, 1)
    x.roll(3, 1); x.roll((1, -2), (0, 1)); x.tril(); x.triu(2)
"""


def ragged_rows(dtype, special):
    """Rows without ties, where positions are unspecified, but for those of `special`."""
    x = (torch.randperm(55).reshape(5, 11) - 20).to(torch.float64 if dtype.is_floating_point else dtype)
    x = (x / 8).to(dtype) if dtype.is_floating_point else x
    if special:
        x[1, 3], x[2, 7], x[3, 0] = math.nan, math.inf, -math.inf
    return x


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32], ids=str)
def test_reductions_count_valid_lanes_only(dtype, layout):
    check(REDUCTIONS, ragged_rows(dtype, special=False), layout=layout, partial=dtype == torch.int32)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_reductions_of_nan_and_infinities(layout):
    check(REDUCTIONS, ragged_rows(torch.float32, special=True), layout=layout)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.float16], ids=str)
def test_ties_go_as_in_pytorch(dtype):
    expressions = """
        x.max(1); x.min(1); x.cummax(1); x.cummin(1); x.sort(stable=True)
        x.sort(descending=True, stable=True); x.sum(1); x.amax(1); x.any(1); x.all(0); x.cumsum(1)
        x.mode(1).values
    """
    check(expressions, torch.randint(3, (5, 11)).to(dtype), layout="tiled")


@pytest.mark.parametrize("length", [1, 2, 7, 16, 33, 100])
def test_sort_of_any_length(length):
    check("x.sort(); x.sort(descending=True); x.topk(1); x.topk(x.size(1))", torch.randn(3, length))


STATISTICS = """
    F.layer_norm(x, x.shape[1:], y[0], y[1]); F.layer_norm(x, x.shape, eps=0.1)
    F.rms_norm(x, x.shape[1:], y[0]); torch.var_mean(x, 1, correction=2)
    torch.std_mean(x, dim=0, keepdim=True); F.embedding(x.argmax(0), y); F.cosine_similarity(x, y)
    F.pairwise_distance(x, y); torch.dist(x, y, 3); x.quantile(0.3, 1)
    x.quantile(0.33, 1, interpolation="higher"); x.nanquantile(0.5, 1, True); torch.linalg.vecdot(x, y)
    F.mse_loss(x, y); F.l1_loss(x, y, reduction="sum"); F.smooth_l1_loss(x, y, reduction="none", beta=0.5)
    F.huber_loss(x, y, delta=2.0); F.kl_div(x, y.abs(), reduction="batchmean")
    F.kl_div(x, y, log_target=True); F.binary_cross_entropy(x.sigmoid(), y.sigmoid())
    F.soft_margin_loss(x, y.sign()); F.binary_cross_entropy_with_logits(x, y.sigmoid(), pos_weight=y[0].abs())
    F.hinge_embedding_loss(x, y.sign()); F.margin_ranking_loss(x, y, x.sign(), margin=0.2)
    F.nll_loss(x, y.argmax(1)); F.cross_entropy(x, y.softmax(1))
    F.cross_entropy(x, y.argmax(1), weight=y[0].abs(), ignore_index=2, label_smoothing=0.1)
    F.cross_entropy(x, y.argmax(1), reduction="none"); x.gather(1, y.argsort(1))
    x.gather(1, y.topk(2).indices); x.take_along_dim(y.argmax(1, keepdim=True), 1)
    x.scatter(1, y.topk(3).indices, 2.0); x.scatter(1, y.argsort(1), y); x.scatter_add(1, (y > 0).long(), y)
    x.scatter(0, y.argsort(0), y); x.scatter_reduce(1, (y > 0).long(), y, "amax", include_self=False)
    x.scatter_reduce(1, (y > 0).long(), y, "mean"); torch.searchsorted(x.sort().values, y)
    torch.bucketize(x, y[0].sort().values, right=True); torch.isin(x.round(), y[0].round())
    F.one_hot(x.argmax(1), 11); x.index_select(1, y[0].topk(3).indices)
    x.index_fill(1, y[0].topk(3).indices, 5.0); x.index_add(0, y.sum(1).argsort(), y, alpha=2)
"""
PRODUCTS = """
    (x + 1) @ (y + 1).T; x.T @ y; x @ y[0]; x[0] @ y.T; x[0] @ y[1]; torch.mv(x, y[0]); torch.dot(x[0], y[0])
    torch.addmm(x @ x.T, x, y.T); torch.addmm(x.sum(1), x, y.T, beta=2, alpha=3); F.linear(x, y, y.sum(1))
    torch.addmv(x.sum(1), x, y[0]); torch.outer(x[0], y.sum(1)); torch.inner(x, y); torch.tensordot(x, y, 2)
    torch.stack([x, y]) @ y.T; x @ torch.stack([x.T, y.T]); torch.bmm(x[:, None], y[:, :, None])
    torch.stack([x, y])[:, None] @ torch.stack([x.T, y.T, x.T]); torch.einsum("ik,jk->ij", x + 1, y + 1)
    torch.einsum("ik,jk", x, y); torch.einsum("ik,ik->i", x, y); torch.einsum("ik->k", x)
    torch.einsum("ii", x @ y.T); torch.einsum("...k,jk->j...", torch.stack([x, y]), y)
    torch.einsum("ik,jk,jl->il", x, y, x); (x @ y.T).trace()
    torch.einsum("bik,bjk->ij", torch.stack([x, y]), torch.stack([y, x]))
"""


@pytest.mark.parametrize("layout", LAYOUTS)
def test_norms_losses_gathers_and_scatters(layout):
    check(STATISTICS, torch.randn(5, 11), torch.randn(5, 11), layout=layout)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.int64], ids=str)
def test_products(dtype, layout):
    x, y = torch.randint(-2, 3, (2, 5, 11)).to(dtype)
    check(PRODUCTS, x, y, layout=layout, partial=dtype == torch.float16)


SHAPES = """
    x.reshape(-1); x.view(3, 4, 4).sum(1); x.reshape(4, -1); x.flatten(); x.unflatten(1, (2, 4)); x.T; x.t()
    x.mT; x[None].permute(2, 0, 1); x[None].movedim(0, 2); x[:, None].squeeze(); x[:, None].squeeze(1)
    x.squeeze(0); x[:, None].expand(-1, 3, -1); x[0].expand_as(x); x.broadcast_to((2, 6, 8))
    x.repeat(2, 1, 3); x.tile(2); x.repeat_interleave(3, 1); x[1]; x[:, -1]; x[2, 3]; x[1:4]; x[:, ::2]
    x[..., 1:-1:3]; x[:, 5:99]; x[:, torch.arange(3) * 2]; x[torch.tensor([[0, 5], [2, 2]])]
    x.narrow(1, 2, 3); x.select(0, 4); x.unbind(0); x.chunk(3, 1); x.chunk(2); x.split(3, 1); x.split([1, 5])
    x.tensor_split(4); torch.stack([x, y, x], 1); torch.cat([x, y])
    torch.cat([x[:, :3], y, x[:, :0], x[:, 7:]], -1); torch.hstack([x, y]); torch.vstack([x[0], y])
    F.pad(x, (1, 2)); F.pad(x, (-1, 0, 2, 1), value=3.0); x.diff(); x.diff(2, 0); x.diagonal(); x.diagonal(3)
    x[0].diag(); x.roll(5); x.rot90(); x.rot90(-1); x.view(torch.int32); x.view(torch.int16)
    x.view(torch.int64); x.view(torch.uint8); x.argmax(); x.argmin(keepdim=True); x.median()
    torch.kron(x[:2, :2], y); torch.cross(x[:, :3], y[:, :3], dim=1)
    torch.meshgrid(x[0], y[:, 0], indexing="xy"); torch.broadcast_tensors(x[0], y)
    x.take(torch.tensor([47, 9])); torch.arange(5); torch.arange(2, 11, 3); torch.arange(5, 0, -2)
    torch.arange(0, 1, 0.3); torch.linspace(0, 1, 5); torch.zeros(2, 3); torch.ones((3,), dtype=torch.int8)
    torch.full([2], 7); torch.eye(3); torch.tensor(2.5); x.new_zeros(5); x.new_full((2, x.size(1)), 4)
    x.new_ones(x.shape); torch.zeros(x.size(0), 2); x[:, :0].sum(1); F.group_norm(x, 2, y[0], y[1])
    torch.zeros(x.shape.numel()); x.H
    F.scaled_dot_product_attention(x[None], y[None], y[None], is_causal=True)
"""


@pytest.mark.parametrize("layout", ["static", "dynamic"])
def test_shapes(layout):
    check(SHAPES, torch.randn(6, 8), torch.randn(6, 8), layout=layout)


LAYERS = """
    x.diag(2); x[0].diag(-1); x.diag_embed(1, 0, 2); x[:2].diagflat(); torch.stack([x, y]).diagonal(1, 1, 2)
    F.pad(x, (2, 3), "reflect"); F.pad(x[None], (1, 2, -1, 3), "replicate"); F.pad(x, (3, 1), "circular")
    x.take(-y.argsort()); x.take_along_dim(-y.argsort()[:1], 1); x[:, -y[0].argsort()]; x.diff(0, 0, y)
    x.scatter(1, y[:4].argsort(), y); x.scatter_add(0, y[:, :3].argsort(0), y); x.tile(0); x.unfold(1, 3, 2)
    x.slice_scatter(y[:, :3], 1, 1, 7, 2); x.select_scatter(y[0], 0, -1); torch.dstack([x, y]); x.hsplit(2)
    x[:, [2, -1]]; torch.ops.prims.convert_element_type.default(x, torch.int32); x / x.shape[1:].numel()
    torch.column_stack([x[0], y[0]]); torch.atleast_3d(x[0], y); F.avg_pool1d(x, 3, 2, 1); F.max_pool1d(x, 2)
    F.avg_pool2d(x[None], 3, 1, 1, count_include_pad=False); F.max_pool2d(x[None], (2, 3), padding=1)
    F.batch_norm(x, y[0], y[1].abs(), y[2], y[3]); F.batch_norm(x, None, None, training=True)
    F.instance_norm(x[None]); x.renorm(2, 0, 2.5); torch.cdist(x, y, 1); torch.trapezoid(x, y[0])
    torch.cumulative_trapezoid(x, dx=2, dim=0); torch.fake_quantize_per_tensor_affine(x, 0.25, 1, -3, 5)
    x.histc(5, -1, 2); x.histc(3); torch.unravel_index(x.argmax(), (6, 8)); x.sum_to_size(8)
    torch.linalg.norm(x, inf); torch.linalg.matrix_norm(x, -1); S.legendre_polynomial_p(x, 4)
    S.hermite_polynomial_h(x, 3); S.hermite_polynomial_he(x, 0); S.laguerre_polynomial_l(x, 3)
    S.chebyshev_polynomial_t(x, 3); S.chebyshev_polynomial_u(x, 1); S.shifted_chebyshev_polynomial_v(x, 2)
    S.chebyshev_polynomial_w(x, 2); F.poisson_nll_loss(x, y.abs(), full=True)
    F.gaussian_nll_loss(x, y, y[:, 0].abs()); F.cosine_embedding_loss(x, y, y[:, 0].sign())
    F.triplet_margin_loss(x, y, x * y, swap=True); F.multilabel_soft_margin_loss(x, y.sigmoid())
"""


@pytest.mark.parametrize("layout", ["static", "dynamic"])
def test_layers_and_rarer_shapes(layout):
    check(LAYERS, torch.randn(6, 8), torch.randn(6, 8), layout=layout)


def test_defaults_and_keywords_that_are_easily_missed():
    expressions = """
        torch.cross(x[:3, :3], y[:3, :3]); torch.linalg.cross(x[:3, :3], y[:3, :3]); (x > 0).any(())
        x.index_select(1, torch.tensor(2)); torch.tensor(torch.equal(x, x[0].expand_as(x)[:1]))
        torch.searchsorted(x, y, sorter=x.argsort()); x.slice_scatter(y[:, :0], 1, 3, 3); x.narrow(1, -3, 2)
        torch.addmv(x[:, 0], mat=x, vec=y[0]); x.split_with_sizes(split_sizes=[2, 4]); x.var(1, True, True)
        x.nanmean(1, dtype=torch.float64); torch.inner(x[0, 0].double(), y); x.tensor_split([1, 4]); x.norm()
        x.kthvalue(2, 0, True); x.median(1, True); x.quantile(torch.tensor([0.2, 1]), keepdim=True)
        torch.linalg.norm(x, "fro"); F.pad(x[None], (-1, 2, 1, -2), "circular"); x.mean(dtype=torch.float16)
        torch.tensordot(x, y, ([0], [0])); x.scatter_reduce(1, y.argsort() // 2, y, "prod"); x.squeeze(())
        x.roll(-9); torch.linalg.matrix_norm(x[:0], inf)
    """
    check(expressions, torch.randn(6, 8), torch.randn(6, 8))


def test_no_function_panics_on_arguments_that_do_not_fit():
    choices, refused = random.Random(0), 0
    for name in _native.function_names() * 12:
        builder = _native.Builder("odd")
        blocks = [builder.full([], 1, "f32"), builder.full([0], 1, "i64"), builder.full([2, 3], 1, "f32")]
        odd = [*blocks, -3, 0, [blocks[2], 1], [1, 1, -9]]
        arguments = [choices.choice(blocks), *choices.choices(odd, k=choices.randrange(4))]
        try:
            builder.call(name, arguments, [])
            builder.finish()
        except exc.Base as error:
            assert not isinstance(error, exc.InternalError), name
            refused += 1
    assert refused


@pytest.mark.parametrize("layout", LAYOUTS)
def test_reshapes_carry_masks(layout):
    expressions = """
        (x + 1).flatten().sum(); (x + 1).T.reshape(-1).mean(); (x - 9).reshape(3, -1).amax(1)
        (x + 1).reshape(-1).var(); (x + 1).reshape(6, -1, 2).sum(1); (x + 1).reshape(6, -1, 2).mean((1, 2))
        (x + 1).reshape(6, -1, 2).sum(2).sum(1); torch.cat([x + 1, x - 3], 1).sum(1)
        torch.stack([x, x + 1], -1).flatten(1).softmax(1).amax(1); (x + 1).repeat_interleave(2, 1).mean(1)
        (x - 9).flatten().topk(3).values; (x - 9).flatten().topk(12).values
        torch.cat([x + 1, x], 1) @ torch.cat([x, x - 1], 1).T; (x + 1).reshape(-1).cumsum(0).amax()
        (x + 1).flatten().reshape(x.shape) * 2; (x + 1).view(torch.int16).count_nonzero(1)
    """
    check(expressions, torch.randn(6, 10), layout=layout)


@pytest.mark.parametrize("table", ["SMOOTH", "STATISTICS", "SHAPES"])
def test_tables_on_the_device_itself(table):
    with _debug.engine("native"):
        check(globals()[table], torch.randn(6, 8) * 2, torch.randn(6, 8) * 2)

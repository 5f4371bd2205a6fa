"""The strict bound admits plain float32 arithmetic in NumPy and PyTorch, and little more."""

import numpy
import torch
import torch.nn.functional as F
from ferrion.ops._judge import verdict
from ferrion.ops._judge.cases import Packed, leaves, redrawn, tensors_in

aten = torch.ops.aten


def passes(overload, args, result):
    packed = Packed.of((args, {}))
    launched = [True for _ in (*leaves(result), *tensors_in(args))]
    reference = verdict.Reference(overload, packed.unpack)
    return reference.judge(verdict.Outcome(packed.unpack(), result), launched, None) is None


def in_order(terms):
    return torch.from_numpy(numpy.add.accumulate(terms.numpy())[-1]).float()


def test_a_sum_may_go_in_order_but_not_round_or_drop_terms():
    x = torch.rand(1000, 100) + 1

    def is_accepted(result):
        return passes(aten.sum.dim_IntList, (x, [0]), result)

    assert is_accepted(in_order(x))
    assert not is_accepted(in_order(x.half()))
    assert not is_accepted(x.half().float().sum(0))
    assert not is_accepted(x[1:].sum(0))


def test_a_convolution_sums_over_all_of_a_filters_weights():
    x, weight = torch.rand(1, 11, 15, 15) + 1, torch.rand(4, 11, 11, 11) + 1
    terms = F.unfold(x, 11)[0, :, None] * weight.flatten(1).T[:, :, None]

    def is_accepted(result):
        args = x, weight, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1
        return passes(aten.convolution.default, args, result.view(1, 4, 5, 5))

    assert is_accepted(in_order(terms))
    assert not is_accepted(in_order(terms.half()))
    assert not is_accepted(terms[1:].sum(0))


def test_sharp_attention_may_be_unfused_but_not_rounded():
    overload, heads = aten._scaled_dot_product_flash_attention_for_cpu.default, torch.rand(3, 4, 4, 9, 25)
    heads = tuple(heads * 18 - 9)

    def unfused(q, k, v):
        scores = (q * 25**-0.5) @ k.mT
        return scores.softmax(-1) @ v, scores.logsumexp(-1)

    assert passes(overload, heads, unfused(*heads))
    assert not passes(overload, heads, unfused(*(x.half().float() for x in heads)))


def test_strided_attention_stays_where_pytorch_is_right():
    overload = aten._scaled_dot_product_flash_attention_for_cpu.default
    packed = Packed.of((tuple(torch.rand(3, 2, 4, 9, 8)), {}))
    for seed in range(8):
        (q, k, v), _ = redrawn(overload, packed, torch.Generator().manual_seed(seed), "strided").unpack()
        scores = (q * 8**-0.5) @ k.mT
        assert not q.is_contiguous()
        assert passes(overload, (q, k, v), (scores.softmax(-1) @ v, scores.logsumexp(-1)))

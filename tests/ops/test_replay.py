"""From its third like call a built-in operator skips its host code, which no result may show."""

import ferrion.ops
import pytest
import torch
from ferrion.ops._library.copies import cat
from ferrion.ops._library.elementwise import copy
from ferrion.ops._replay import replayed


@pytest.fixture
def counted():
    def make(function):
        def count(*args, **kwargs):
            calls.append(args)
            return function(*args, **kwargs)

        calls = []
        return replayed(count), calls

    return make


def test_like_calls_are_replayed_on_their_own_tensors(counted, device):
    def flipped(x):
        scratch = copy(x.new_empty(x[1:].shape), x[1:])
        return None, copy(x.new_empty(scratch.shape), scratch).T, x

    function, calls = counted(flipped)
    inputs = [torch.randn(5, 8, device=device) for _ in range(5)]
    for x, (nothing, y, same) in zip(inputs, list(map(function, inputs)), strict=True):
        assert nothing is None and same is x
        assert torch.equal(y, x[1:].T) and y.stride() == (1, 8)
    assert len(calls) == 2


def test_asking_for_a_common_dtype_is_no_obstacle(counted, device):
    function, calls = counted(cat)
    for x in torch.randn(4, 8, device=device):
        assert torch.equal(function([x, x[:4].double()]), torch.cat([x, x[:4].double()]))
    assert len(calls) == 2


@pytest.mark.parametrize("more", [lambda x: x[0].item(), torch.zeros_like, torch.neg])
def test_host_code_that_reads_or_computes_always_runs(counted, device, more):
    function, calls = counted(lambda x: (more(x), copy(torch.empty_like(x), x))[1])
    for x in torch.randn(4, 8, device=device):
        assert torch.equal(function(x), x)
    assert len(calls) == 4


def test_whatever_host_code_can_see_tells_calls_apart(device):
    x, whole = torch.randn(64, device=device), torch.arange(8, device=device)
    calls = [
        ("mul.Tensor", x[:8], other)
        for other in (0.0, -0.0, 2, x[8:16], x[9:17], x[:16:2], x[:8], x[0], whole)
    ]
    calls += [("mul.Tensor", whole, other) for other in (1, 1.0, True)]
    for default in (torch.float64, torch.float32):
        torch.set_default_dtype(default)
        for name, a, b in calls * 3:
            actual, expected = ferrion.ops.builtin(name)(a, b), a * b
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)
            assert torch.equal(actual.signbit(), expected.signbit())


def test_a_replay_declines_what_host_code_would(device):
    x, add_, clone = torch.ones(64, device=device), *map(ferrion.ops.builtin, ("add_.Tensor", "clone"))
    for _ in range(3):
        version, target = x._version, x[:8]
        assert add_(target, x[8:16]) is target and x._version > version
        assert torch.equal(clone(x), x)
    with pytest.raises(ferrion.ops.Declined):
        add_(x[:8], x[4:12])
    with pytest.raises(ferrion.ops.Declined):
        clone(torch._neg_view(x))
    assert x.tolist() == [4] * 8 + [1] * 56

"""Trains a tensor- and sequence-parallel transformer block, and a mixture of experts, under `torch.compile`.

    torchrun --standalone --nproc-per-node 2 examples/distributed/train_compiled.py [cpu | cuda]

Each step is compared with the whole model in one process. By default it takes the GPUs if there are any.
Ranks share them if there are too few, which is slow.
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from ferrion import collectives, symm_mem

WIDTH, HEAD, TOKENS, CHOICES = 24, 8, 10, 2


class Whole:
    """The layers' products and experts, in one process."""

    def columns(self, x, weight):
        return x @ weight

    rows = columns

    def experts(self, x, choices, weights, up, down):
        each = torch.einsum(
            "tch,tchw->tcw", F.silu(torch.einsum("tw,tcwh->tch", x, up[choices])), down[choices]
        )
        return (each * weights[:, :, None]).sum(1)


class Sharded:
    """The same where a rank has a part of the tokens, heads, hidden units and experts."""

    def __init__(self, group):
        self.group, self.size = group, group.size()

    def columns(self, x, weight):
        return collectives.all_gather_matmul(x, weight, self.group)

    def rows(self, x, weight):
        return collectives.matmul_reduce_scatter(x, weight, self.group)

    def experts(self, x, choices, weights, up, down):
        tokens, routing = collectives.dispatch(x, choices, self.size * len(up), self.group)
        # A grouped product would take `ends`. Masks serve as well for two small experts.
        rows, ends = torch.arange(len(tokens), device=x.device)[:, None], routing.counts.cumsum(0)
        is_its = (rows >= ends - routing.counts) & (rows < ends)
        y = (F.silu(tokens @ up) @ down * is_its.T[:, :, None]).sum(0)
        return collectives.combine(y, routing, weights, self.group)


def block(layers, x, norms, qkv, project, up, down):
    heads = layers.columns(F.rms_norm(x, [WIDTH], norms[0]), qkv).unflatten(1, (-1, 3, HEAD))
    mixed = F.scaled_dot_product_attention(*heads.permute(2, 1, 0, 3)[:, None], is_causal=True)
    x = x + layers.rows(mixed[0].transpose(0, 1).flatten(1), project)
    return x + layers.rows(F.gelu(layers.columns(F.rms_norm(x, [WIDTH], norms[1]), up)), down)


def mixture(layers, x, router, up, down):
    weights, choices = (x @ router).softmax(1).topk(CHOICES)
    return x + layers.experts(x, choices, weights, up, down)


def shapes(model, size):
    """Of each weight, with the dimension along which the ranks split it. All have the whole of the first."""
    if model is mixture:
        return [((WIDTH, 2 * size), None), ((2 * size, WIDTH, 12), 0), ((2 * size, 12, WIDTH), 0)]
    heads, hidden = size * HEAD, size * 20
    return [
        ((2, WIDTH), None),
        ((WIDTH, 3 * heads), 1),
        ((heads, WIDTH), 0),
        ((WIDTH, hidden), 1),
        ((hidden, WIDTH), 0),
    ]


def train(model, group, device, backend="inductor", tokens=TOKENS):
    rank, size = group.rank(), group.size()
    torch.manual_seed(0)
    sizes, dims = zip(((size * tokens, WIDTH), 0), *shapes(model, size), strict=True)

    def parts(tensors):
        return [
            each if dim is None else each.chunk(size, dim)[rank]
            for each, dim in zip(tensors, dims, strict=True)
        ]

    whole = [(torch.randn(shape) / 4).to(device).requires_grad_() for shape in sizes]
    own = [each.detach().clone().requires_grad_() for each in parts(whole)]
    compiled, layers = torch.compile(model, fullgraph=True, backend=backend), Sharded(group)
    optimizers = [torch.optim.SGD(each, lr=1e-3) for each in (whole, own)]
    for _ in range(3):
        model(Whole(), *whole).square().sum().backward()
        compiled(layers, *own).square().sum().backward()
        collectives.all_reduce(own[1].grad, group, out=own[1].grad)  # It has seen only this rank's tokens.
        got, want = [each.grad for each in own], parts([each.grad for each in whole])
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    symm_mem.check(group)


if __name__ == "__main__":
    device = sys.argv[1] if sys.argv[1:] else "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
            os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo")  # Within a node, the ranks need it only to meet.
    for model in (block, mixture):
        train(model, dist.group.WORLD, device)
        print(f"rank {dist.get_rank()} on {device} has one process's gradients for the {model.__name__}")
    dist.destroy_process_group()

"""A transformer block on Ferrion's RMSNorm, attention and matmul, trained under `torch.compile`."""

import copy
import math

import ferrion
import ferrion.language as hl
import torch

kernel = ferrion.kernel(dot_precision="ieee")


@kernel
def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    out = a.new_empty(a.size(0), b.size(1))
    for rows, columns in hl.tile(out.size()):
        total = hl.zeros([rows, columns])
        for inner in hl.tile(a.size(1)):
            total = hl.dot(a[rows, inner], b[inner, columns], acc=total)
        out[rows, columns] = total
    return out


class Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return matmul(a, b)

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return matmul(grad, b.T), matmul(a.T, grad)


@kernel
def rms_norm(x: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    out, inverse = torch.empty_like(x), x.new_empty(x.size(0))
    for rows in hl.tile(x.size(0)):
        inverse[rows] = torch.rsqrt(x[rows, :].square().mean(1) + 1e-6)
        out[rows, :] = x[rows, :] * inverse[rows, None] * weight[None, :]
    return out, inverse


@kernel
def rms_norm_gradients(
    grad: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, inverse: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    grad_x, grad_weight = torch.empty_like(x), torch.zeros_like(weight)
    for rows in hl.tile(x.size(0)):
        scale = inverse[rows, None]
        unit, weighted = x[rows, :] * scale, grad[rows, :] * weight[None, :]
        grad_x[rows, :] = (weighted - unit * (weighted * unit).mean(1, keepdim=True)) * scale
        hl.atomic_add(grad_weight, [slice(None)], (grad[rows, :] * unit).sum(0))
    return grad_x, grad_weight


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        out, inverse = rms_norm(x, weight)
        ctx.save_for_backward(x, weight, inverse)
        return out

    @staticmethod
    def backward(ctx, grad):
        return rms_norm_gradients(grad, *ctx.saved_tensors)


def causal_scores(q, k, head, rows, keys):
    scores = q[head, rows, :] @ k[head, keys, :].T / math.sqrt(q.size(2))
    return torch.where(keys.index[None, :] <= rows.index[:, None], scores, -math.inf)


@kernel
def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    heads, length, width = q.shape
    out, log_sums = torch.empty_like(q), q.new_empty(heads, length)
    for head, rows in hl.tile([heads, length], block_size=[1, None]):
        top, weight, mixed = hl.full([rows], -math.inf), hl.zeros([rows]), hl.zeros([rows, width])
        for keys in hl.tile(rows.end):
            scores = causal_scores(q, k, head.begin, rows, keys)
            new_top = torch.maximum(top, scores.amax(1))
            shares, shrink = torch.exp(scores - new_top[:, None]), torch.exp(top - new_top)
            top, weight = new_top, weight * shrink + shares.sum(1)
            mixed = mixed * shrink[:, None] + shares @ v[head.begin, keys, :]
        out[head.begin, rows, :] = mixed / weight[:, None]
        log_sums[head.begin, rows] = top + torch.log(weight)
    return out, log_sums


@kernel
def attention_gradients(grad, q, k, v, out, log_sums):
    heads, length, width = q.shape
    grad_q, grad_k, grad_v = torch.zeros_like(q), torch.empty_like(k), torch.empty_like(v)
    for head, keys in hl.tile([heads, length], block_size=[1, None]):
        for_k, for_v = hl.zeros([keys, width]), hl.zeros([keys, width])
        for rows in hl.tile(keys.begin, length):
            scores = causal_scores(q, k, head.begin, rows, keys)
            shares = torch.exp(scores - log_sums[head.begin, rows][:, None])
            upstream = grad[head.begin, rows, :]
            centre = (upstream * out[head.begin, rows, :]).sum(1, keepdim=True)
            for_scores = shares * (upstream @ v[head.begin, keys, :].T - centre) / math.sqrt(width)
            for_v += shares.T @ upstream
            for_k += for_scores.T @ q[head.begin, rows, :]
            hl.atomic_add(grad_q, [head.begin, rows, slice(None)], for_scores @ k[head.begin, keys, :])
        grad_k[head.begin, keys, :], grad_v[head.begin, keys, :] = for_k, for_v
    return grad_q, grad_k, grad_v


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v):
        out, log_sums = attention(q, k, v)
        ctx.save_for_backward(q, k, v, out, log_sums)
        return out

    @staticmethod
    def backward(ctx, grad):
        return attention_gradients(grad, *ctx.saved_tensors)


class Block(torch.nn.Module):
    """With `plain`, the same block in PyTorch's own operators."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.plain = heads, False
        self.norms = torch.nn.Parameter(1 + torch.randn(2, width) / 10)
        shapes = [(width, 3 * width), (width, width), (width, 3 * width), (3 * width, width)]
        self.weights = torch.nn.ParameterList(torch.randn(shape) / math.sqrt(shape[0]) for shape in shapes)

    def norm(self, x, weight):
        return torch.rms_norm(x, weight.shape, weight, 1e-6) if self.plain else RmsNorm.apply(x, weight)

    def project(self, x, index):
        return x @ self.weights[index] if self.plain else Matmul.apply(x, self.weights[index])

    def attend(self, q, k, v):
        if self.plain:
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return Attention.apply(q, k, v)

    def forward(self, x):
        qkv = self.project(self.norm(x, self.norms[0]), 0).view(x.size(0), 3, self.heads, -1)
        mixed = self.attend(*qkv.permute(1, 2, 0, 3).unbind())
        x = x + self.project(mixed.transpose(0, 1).flatten(1), 1)
        hidden = torch.nn.functional.gelu(self.project(self.norm(x, self.norms[1]), 2))
        return x + self.project(hidden, 3)


def main(device: str, backend: str = "aot_eager") -> None:
    block = Block(width=48, heads=2).to(device)
    reference = copy.deepcopy(block)
    reference.plain = True
    compiled = torch.compile(block, fullgraph=True, backend=backend)
    optimizer = torch.optim.SGD([*block.parameters(), *reference.parameters()], lr=0.1)
    x, target = torch.randn(2, 77, 48, device=device)
    losses = []
    for _ in range(5):
        optimizer.zero_grad()
        loss, expected = ((model(x) - target).square().mean() for model in (compiled, reference))
        (loss + expected).backward()
        for ours, theirs in zip(block.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-5)
        optimizer.step()
        losses.append(loss.item())
    assert losses == sorted(losses, reverse=True)


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu", backend="inductor")

"""RMS normalisation with its gradient. A registered block size gives each program a row of partial sums."""

import ferrion
import ferrion.language as hl
import torch


@ferrion.kernel
def forward(x: torch.Tensor, weight: torch.Tensor, eps: float) -> tuple[torch.Tensor, torch.Tensor]:
    out = torch.empty_like(x)
    inverse = torch.empty(x.size(0), device=x.device)
    for rows in hl.tile(x.size(0)):
        values = x[rows, :].float()
        scale = torch.rsqrt(values.square().mean(1) + eps)
        inverse[rows] = scale
        out[rows, :] = values * scale[:, None] * weight[None, :]
    return out, inverse


@ferrion.kernel
def backward(
    grad: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, inverse: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    count, width = x.size()
    share = hl.register_block_size(count)
    grad_x = torch.empty_like(x)
    partial_sums = torch.empty([ferrion.cdiv(count, share), width], device=x.device)
    for mine in hl.tile(count, block_size=share):
        grad_weight = hl.zeros([width])
        for rows in hl.tile(mine.begin, mine.end):
            scale = inverse[rows][:, None]
            unit, upstream = x[rows, :] * scale, grad[rows, :].float()
            grad_weight += (upstream * unit).sum(0)
            weighted = upstream * weight[None, :]
            grad_x[rows, :] = (weighted - unit * (weighted * unit).mean(1, keepdim=True)) * scale
        partial_sums[mine.id, :] = grad_weight
    return grad_x, partial_sums.sum(0).to(weight.dtype)


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps):
        out, inverse = forward(x, weight, eps)
        ctx.save_for_backward(x, weight, inverse)
        return out

    @staticmethod
    def backward(ctx, grad):
        return *backward(grad, *ctx.saved_tensors), None


def main(device: str) -> None:
    x = torch.randn(100, 300, device=device, requires_grad=True)
    weight = torch.randn(300, device=device, requires_grad=True)
    grad = torch.randn_like(x)
    got, want = RmsNorm.apply(x, weight, 1e-5), torch.rms_norm(x, [300], weight, 1e-5)
    torch.testing.assert_close(got, want)
    gradients = [torch.autograd.grad(each, (x, weight), grad) for each in (got, want)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")

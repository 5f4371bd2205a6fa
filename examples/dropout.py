"""Dropout that stores no mask: the seed alone gives the same numbers again, whatever the tile sizes."""

import ferrion
import ferrion.language as hl
import torch


@ferrion.kernel
def dropout(x: torch.Tensor, p: float, seed: int) -> torch.Tensor:
    out = torch.empty_like(x)
    for i, j in hl.tile(x.size()):
        keep = hl.rand([i, j], seed=seed) >= p
        out[i, j] = torch.where(keep, x[i, j] / (1 - p), 0.0)
    return out


def main(device: str) -> None:
    x = torch.rand(200, 300, device=device) + 1
    out = dropout(x, 0.25, seed=7)
    assert abs((out == 0).float().mean().item() - 0.25) < 0.01
    # The backward pass is the same kernel on the gradient.
    torch.testing.assert_close(dropout(torch.ones_like(x), 0.25, seed=7) * x, out)
    assert not torch.equal(dropout(x, 0.25, seed=8), out)


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")

"""`h[t] = decay[t] * h[t - 1] + x[t]` along each row, as a parallel scan with a function of our own."""

import ferrion
import ferrion.language as hl
import torch


def compose(first, second):
    """Each step is the map `h -> a * h + b`, and two such maps make one."""
    (a1, b1), (a2, b2) = first, second
    return a1 * a2, a2 * b1 + b2


@ferrion.kernel
def linear_recurrence(decay: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    for rows in hl.tile(x.size(0)):
        _, out[rows, :] = hl.associative_scan(compose, (decay[rows, :], x[rows, :]), dim=1)
    return out


def main(device: str) -> None:
    decay, x = torch.rand(20, 300, device=device), torch.randn(20, 300, device=device)
    want = x.clone()
    for step in range(1, 300):
        want[:, step] += decay[:, step] * want[:, step - 1]
    torch.testing.assert_close(linear_recurrence(decay, x), want)


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")

"""A product with a long sum. Programs split the sum, a tunable says how, and atomics join it."""

import ferrion
import ferrion.language as hl
import torch
from ferrion.autotuner import PowerOfTwoFragment


@ferrion.kernel(dot_precision="ieee")
def split_k_matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    (m, k), n = a.size(), b.size(1)
    splits = hl.register_tunable("splits", PowerOfTwoFragment(1, 64))
    share = ferrion.next_power_of_2(ferrion.cdiv(k, splits))
    out = torch.zeros([m, n], device=a.device)
    for i, j, mine in hl.tile([m, n, k], block_size=[None, None, share]):
        acc = hl.zeros([i, j])
        for inner in hl.tile(mine.begin, mine.end):
            acc = hl.dot(a[i, inner], b[inner, j], acc=acc)
        hl.atomic_add(out, [i, j], acc)
    return out


def main(device: str) -> None:
    a, b = torch.randn(20, 5000, device=device), torch.randn(5000, 30, device=device)
    torch.testing.assert_close(split_k_matmul(a, b), a @ b, rtol=1e-3, atol=1e-3)


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")

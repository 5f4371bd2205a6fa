"""The kernels that `format1.pt2` names. Commit 9144745 saved it from `Model`, with a dynamic size."""

import ferrion
import ferrion.language as hl
import torch


@ferrion.kernel(autotune_effort="none", static_shapes=False)
def row_sums(x, scale):
    out = x.new_empty(x.size(0))
    for rows in hl.tile(x.size(0)):
        out[rows] = x[rows, :].sum(1) * scale
    return out


@ferrion.kernel(autotune_effort="none", static_shapes=False)
def accumulate(total, x):
    before = torch.empty_like(total)
    for tile in hl.tile(total.size(0)):
        before[tile] = total[tile]
        total[tile] += x[tile]
    return total, before


class Model(torch.nn.Module):
    def forward(self, total, x):
        return accumulate(total, row_sums(x, 2.0))[1] + total

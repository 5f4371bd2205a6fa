import ferrion
import ferrion.language as hl
import torch


@ferrion.aot_kernel(batched=[[0, None], None])
def scaled_rows(x, factor):
    out = torch.empty_like(x)
    for rows, columns in hl.tile(x.size()):
        out[rows, columns] = x[rows, columns] * factor
    return out

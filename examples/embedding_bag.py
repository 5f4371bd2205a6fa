"""The mean embedding of each bag of ids. `hl.jagged_tile` gives every row of a tile its own length."""

import ferrion
import ferrion.language as hl
import torch


@ferrion.kernel(static_shapes=False)
def embedding_bag(table: torch.Tensor, ids: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    out = torch.empty([offsets.size(0) - 1, table.size(1)], dtype=table.dtype, device=table.device)
    for bags, features in hl.tile(out.size()):
        starts = offsets[bags]
        lengths = offsets[bags + 1] - starts
        total = hl.zeros([bags, features])
        for members in hl.jagged_tile(lengths):
            rows = ids[starts[:, None] + members.index[None, :]]
            total += table[rows, features].sum(1)
        out[bags, features] = total / lengths.clamp(min=1)[:, None]
    return out


def main(device: str) -> None:
    table = torch.randn(500, 40, device=device)
    offsets = torch.tensor([0, 3, 3, 40, 41, 90], device=device)
    ids = torch.randint(500, (90,), device=device)
    want = torch.nn.functional.embedding_bag(ids, table, offsets, include_last_offset=True)
    torch.testing.assert_close(embedding_bag(table, ids, offsets), want)


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")

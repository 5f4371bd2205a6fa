import ferrion
import ferrion.language as hl
import torch


@ferrion.kernel(static_shapes=False)
def matrix_vector(out, matrix, vector):
    for rows in hl.tile(matrix.size(0)):
        total = hl.zeros([rows], dtype=torch.float32)
        for columns in hl.tile(matrix.size(1)):
            terms = matrix[rows, columns].to(torch.float32) * vector[columns][None, :]
            total = total + terms.sum(1)
        out[rows] = total


def mv__default_kernel_impl(self, vec):
    if self.dim() != 2 or vec.shape != self.shape[1:]:
        raise ValueError("expected a matrix and a vector as long as its rows")
    if self.dtype is torch.bool:
        raise TypeError("bool has no products")
    out = self.new_empty(self.size(0))
    if out.numel():
        matrix_vector(out, self, vec)
    return out

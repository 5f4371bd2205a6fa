import ferrion
import ferrion.language as hl
import torch


@ferrion.kernel(static_shapes=False)
def lerp(out, start, end, weight):
    for tile in hl.tile(out.size()):
        a, b = start[tile].to(torch.float32), end[tile].to(torch.float32)
        out[tile] = torch.lerp(a, b, weight)


def lerp__Scalar_kernel_impl(self, end, weight):
    if self.dtype != end.dtype:
        raise TypeError("the operands must have one dtype")
    start, end = torch.broadcast_tensors(self, end)
    out = self.new_empty(start.shape)
    if out.numel():
        lerp(*(torch.atleast_1d(x) for x in (out, start, end)), float(weight))
    return out

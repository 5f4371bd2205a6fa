import ferrion.ops

neg__default_kernel_impl = ferrion.ops.builtin("neg.default")

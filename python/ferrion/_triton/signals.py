"""The Triton functions that Helion offers to `hl.triton_kernel`."""

# mypy: ignore-errors

import triton
import triton.language as tl


@triton.jit
def triton_wait_signal(
    addr,
    expect: tl.constexpr,
    update: tl.constexpr,
    sem: tl.constexpr,
    scope: tl.constexpr,
    op: tl.constexpr,
    skip_sync: tl.constexpr,
    sync_before: tl.constexpr = False,
):
    """Waits until the word at `addr` is `expect`. With `op="atomic_cas"` it then becomes `update`."""
    tl.static_assert((op == "ld") | (op == "atomic_cas"), 'op is "ld" or "atomic_cas"')
    if sync_before:
        tl.debug_barrier()
    is_waiting = True
    while is_waiting:
        if op == "ld":
            seen = tl.atomic_or(addr, 0, sem=sem, scope=scope)
        else:
            dtype: tl.constexpr = addr.dtype.element_ty
            wanted, new = tl.full([], expect, dtype), tl.full([], update, dtype)
            seen = tl.atomic_cas(addr, wanted, new, sem=sem, scope=scope)
        is_waiting = seen != expect
    if not skip_sync:
        tl.debug_barrier()

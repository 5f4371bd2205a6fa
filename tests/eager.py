"""Evaluates expressions on blocks inside a kernel, and compares them with eager PyTorch.

A layout says how the inputs become blocks. `static` and `dynamic` load them whole, the latter with run-time
sizes and so with spare lanes. `tiled` loads the last dimension through one tile that is longer than it.
"""

import math
import os
import warnings

import ferrion
import ferrion.language as hl
import torch
import torch.nn.functional as F

DEVICE = os.environ.get("FERRION_TEST_DEVICE", "cpu")
LAYOUTS = ("static", "dynamic", "tiled")
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def _parts(result):
    return list(result) if isinstance(result, (tuple, list)) else [result]


def _store(functions, blocks, outs, tile):
    results = [part for function in functions for part in _parts(function(*blocks))]
    for result, out in zip(results, outs, strict=True):
        assert (result.dtype, result.ndim) == (out.dtype, out.ndim), (
            f"gives {result.dtype}, rank {result.ndim}"
        )
        is_tile = [tile is not None and size == tile.block_size for size in result.shape]
        out[tuple(tile if each else slice(None) for each in is_tile)] = result


def _whole(functions, inputs, outs):
    for _ in hl.grid(1):
        _store(functions, [each[...] for each in inputs], outs, None)


def _tiled(functions, inputs, outs):
    for tile in hl.tile(inputs[0].size(-1), block_size=32):
        _store(functions, [each[..., tile] for each in inputs], outs, tile)


def _check(cases, inputs, layout):
    functions = [function for _, function, _ in cases]
    wanted = [(text, part) for text, _, parts in cases for part in parts]
    outs = [torch.full(part.shape, 77, device=DEVICE).to(part.dtype) for _, part in wanted]
    kernel = ferrion.kernel(
        _tiled if layout == "tiled" else _whole,
        static_shapes=layout != "dynamic",
        autotune_effort="none",
        dot_precision="ieee",
    )
    kernel(functions, [each.to(DEVICE) for each in inputs], outs)
    for (text, want), got in zip(wanted, outs, strict=True):
        tolerance = _TOLERANCES.get(want.dtype, 0)
        close = {"rtol": tolerance, "atol": tolerance, "equal_nan": True}
        torch.testing.assert_close(got.cpu(), want, **close, msg=lambda found, text=text: f"{text}: {found}")


def check(expressions, *inputs, layout="static", partial=False):
    """`expressions` has one on each line, or several between semicolons, over `x`, `y` and `z`.

    With `partial`, those that PyTorch itself refuses for these dtypes are left out.
    """
    cases = []
    for text in filter(None, map(str.strip, expressions.replace("\n", ";").split(";"))):
        names = {"torch": torch, "F": F, "S": torch.special, "inf": math.inf, "__name__": "expression"}
        function = eval(f"lambda {', '.join('xyz'[: len(inputs)])}: ({text})", names)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                cases.append((text, function, _parts(function(*(each.clone() for each in inputs)))))
        except (RuntimeError, TypeError):
            if not partial:
                raise
    assert cases
    try:
        _check(cases, inputs, layout)
    except (AssertionError, ferrion.exc.Base) as error:
        raise AssertionError("\n".join(_failures(cases, inputs, layout)) or str(error)) from None


def _failures(cases, inputs, layout):
    for case in cases:
        try:
            _check([case], inputs, layout)
        except (AssertionError, ferrion.exc.Base) as error:
            yield f"{case[0]} -> {type(error).__name__}: {' '.join(str(error).split())}"

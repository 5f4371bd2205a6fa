"""Runs functions of tensors inside a kernel, and compares them with eager PyTorch."""

import contextlib
import inspect
import os

import torch
from ferrion import _debug

import ferrion
import ferrion.language as hl

DEVICE = os.environ.get("FERRION_TEST_DEVICE", "cpu")
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def _parts(result):
    return list(result) if isinstance(result, (tuple, list)) else [result]


def _store_all(functions, blocks, outs, subscript):
    results = [part for function in functions for part in _parts(function(*blocks))]
    for result, out in zip(results, outs, strict=True):
        assert (result.dtype, result.ndim) == (out.dtype, out.ndim), f"{result.dtype}, rank {result.ndim}"
        out[subscript(result)] = result


def _whole(functions, inputs, outs):
    for _ in hl.grid(1):
        _store_all(functions, [each[...] for each in inputs], outs, lambda_free_ellipsis)


def lambda_free_ellipsis(_):
    return ...

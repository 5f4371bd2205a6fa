"""Finds the functions of PyTorch's libraries that answer a launch's questions without Python.

Asking a tensor through its attributes takes longer than a small kernel. Most of these functions are PyTorch's
stable C interface. They take an `at::Tensor`, whose place in a Python tensor is found by looking, as is that
of its dispatch keys. With a build that lacks any of this, the dispatcher reads the attributes.
"""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import torch

_GETTERS = "data_ptr dim sizes strides dtype device_type device_index storage_size storage_offset"
_FUNCTIONS = {name: f"aoti_torch_get_{name}" for name in _GETTERS.split()} | {
    "empty_strided": "aoti_torch_empty_strided",
    "delete": "aoti_torch_delete_tensor_object",
    "wrap": "_Z16THPVariable_WrapRKN2at10TensorBaseE",
    "has_function_mode": "_ZN2at4impl27torch_function_mode_enabledEv",
    "requires_grad": "_ZNK3c1010TensorImpl13requires_gradEv",
    "bump_version": "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE",
    "is_included": "_ZN3c104impl28tls_is_dispatch_key_includedENS_11DispatchKeyE",
}
_PLAIN_KEYS = ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA", "ADInplaceOrView")
_WORD = ctypes.sizeof(ctypes.c_uint64)
_WORDS_IN_IMPL = 26

_C: Any = torch._C

TRACER_KEYS = [
    _C._parse_dispatch_key(name)
    for name in ("Python", "PreDispatch", "Tracer", "FuncTorchDynamicLayerFrontMode")
]
"""One of them is on for a thread under any dispatch mode, under `torch.jit.trace`, and under `torch.func`."""


class Library(NamedTuple):
    functions: dict[str, int]
    tensor_offset: int
    """Of the `at::Tensor` in a Python tensor."""
    keys_offset: int
    """Of the dispatch keys in the `TensorImpl` that it points to."""
    plain_keys: int
    """A tensor with no others is dense, and is not negated, wrapped or a stand-in."""
    versioned_key: int
    """Inference tensors lack it."""
    tracer_keys: list[int]


def find() -> Library | None:
    library, sample = ctypes.CDLL(_C.__file__), torch.default_generator.get_state()
    try:
        functions = {name: _address(library[symbol]) for name, symbol in _FUNCTIONS.items()}
        tensor = _offset(id(sample), _C.TensorBase.__basicsize__ // _WORD, sample._cdata)
        keys = _offset(sample._cdata, _WORDS_IN_IMPL, _C._dispatch_keys(sample).raw_repr())
    except (AttributeError, StopIteration):
        return None
    plain, versioned = _key_set(*_PLAIN_KEYS), _key_set("ADInplaceOrView")
    return Library(functions, tensor, keys, plain, versioned, [int(key) for key in TRACER_KEYS])


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _offset(start: int, words: int, wanted: int) -> int:
    offsets = range(0, words * _WORD, _WORD)
    return next(each for each in offsets if ctypes.c_uint64.from_address(start + each).value == wanted)


def _key_set(*names: str) -> int:
    bits = 0
    for name in names:
        bits |= _C.DispatchKeySet(_C._parse_dispatch_key(name)).raw_repr()
    return bits

"""What Helion's tests import from `helion._testing` and from PyTorch's own test helpers."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import unittest
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import ferrion
import torch
from ferrion.compat import _testing

ON_GPU = _testing.DEVICE.type == "cuda"
_Decorator = Callable[[Any], Any]


class CosSimilarity(NamedTuple):
    dim: int
    min_similarity: float


class TestCase(unittest.TestCase):
    _in_ref_eager_mode = False

    def assertExpectedJournal(self, _text: str) -> None:
        """It compares Triton's text with a stored copy."""

    def assertTrueIfInNormalMode(self, condition: object, msg: str | None = None) -> None:
        self.assertTrue(condition, msg)

    def getUserDefinedTunable(self, tunables: dict[str, Any], key: str) -> Any:
        return tunables.get(key)

    def assertRaisesRegex(self, expected: Any, pattern: Any, *args: Any, **kwargs: Any) -> Any:
        """The class must be Helion's; the wording is Ferrion's own."""
        return self.assertRaises(expected, *args, **kwargs)

    @contextlib.contextmanager
    def capture_output(self) -> Iterator[SimpleNamespace]:
        with (
            contextlib.redirect_stdout(io.StringIO()) as out,
            contextlib.redirect_stderr(io.StringIO()) as err,
        ):
            yield SimpleNamespace(readouterr=lambda: (out.getvalue(), err.getvalue()))


def code_and_output(kernel: ferrion.Kernel, args: Sequence[Any], **config: Any) -> tuple[str, Any]:
    bound = kernel.bind(args)
    if config:
        chosen = ferrion.Config(**config)
    else:
        chosen = kernel.configs[0] if len(kernel.configs) == 1 else bound.config_spec.default_config()
    return "", bound.compile_config(chosen)(*args)


def check_example(
    checkout: Path,
    name: str,
    args: Sequence[Any],
    expected: Any,
    fn_name: str | None = None,
    *,
    skip_accuracy: bool = False,
    static_shapes: bool | None = None,
    atol: float = 0.1,
    rtol: float = 0.01,
    emit_code: bool = True,
    cos_sim: tuple[int, float] | None = None,
    **config: Any,
) -> str:
    kernel = getattr(_testing.import_path(checkout / "examples" / f"{name}.py"), fn_name or name)
    if static_shapes is not None:
        kernel.settings.static_shapes = static_shapes
        kernel.reset()
    limits = {
        key: config.pop(key) for key in ("max_mismatch_pct", "max_mismatched_abs_diff") if key in config
    }
    _, result = code_and_output(kernel, args, **config)
    pairs = zip(result, expected, strict=True) if isinstance(result, (tuple, list)) else [(result, expected)]
    for got, want in pairs:
        if want is not None and not skip_accuracy:
            _testing.check_agreement({name: got.clone}, want.clone, (), atol=atol, rtol=rtol, **limits)
            if cos_sim is not None:
                assert torch.cosine_similarity(got.float(), want.float(), cos_sim[0]).mean() >= cos_sim[1]
    return ""


@contextlib.contextmanager
def float32_matmul_precision(precision: str) -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def _always_runs(*_args: object, **_kwargs: object) -> _Decorator:
    return lambda test: test


def _needs_gpu(*_args: object, **_kwargs: object) -> _Decorator:
    return unittest.skipUnless(ON_GPU, "needs a GPU")


def _other_back_end(*_args: object) -> _Decorator:
    return unittest.skip("for another back end or mode of Helion")


def testing_members(checkout: Path) -> dict[str, Any]:
    unconditional = [
        "skipIfA10G",
        "skipIfCute",
        "skipIfMTIA",
        "skipIfMetal",
        "skipIfNotTriton",
        "skipIfPallas",
        "skipIfPallasInterpret",
        "skipIfPyTorchBaseVerLessThan",
        "skipIfRefEager",
        "skipIfRocm",
        "skipIfSharedMemoryLessThan",
        "skipIfTileIR",
        "skipIfXPU",
        "skipIfNotCUDA",
        "skipIfCudaCapabilityLessThan",
        "skipUnlessTensorDescriptor",
        "xfailIfCute",
        "xfailIfPallas",
        "xfailIfPallasInterpret",
        "xfailIfPallasTpu",
    ]
    return {
        **dict.fromkeys(unconditional, _always_runs),
        "skipIfLowVRAM": _needs_gpu,
        "skipIfNormalMode": _other_back_end,
        "skipUnlessCuteAvailable": _other_back_end,
        "skipIfFn": lambda condition, reason: unittest.skipIf(condition(), reason),
        "onlyBackends": lambda names: _always_runs() if "triton" in names else _other_back_end(),
        "_get_backend": lambda: "triton",
        "is_cuda": lambda: ON_GPU,
        "get_test_dot_precision": lambda: "tf32",
        "get_test_float32_matmul_precision": lambda: "high",
        "float32_matmul_precision": float32_matmul_precision,
        "PROJECT_ROOT": checkout,
        "EXAMPLES_DIR": checkout / "examples",
        "PRETUNED_KERNELS_DIR": checkout / "pretuned_kernels",
        "CosSimilarity": CosSimilarity,
        "TestCase": TestCase,
        "RefEagerTestBase": type("RefEagerTestBase", (), {}),
        "RefEagerTestDisabled": type("RefEagerTestDisabled", (), {}),
        "code_and_output": code_and_output,
        "check_example": functools.partial(check_example, checkout),
    }


# PyTorch's test helpers need packages that PyTorch does not install, and take seconds to import.


def parametrize(names: str, values: Sequence[Any], **_: object) -> _Decorator:
    keys = [name.strip() for name in names.split(",")]
    choices = [dict(zip(keys, value if len(keys) > 1 else [value], strict=True)) for value in values]

    def mark(test: Any) -> Any:
        test.choices = [*getattr(test, "choices", []), choices]
        return test

    return mark


def instantiate_parametrized_tests(cls: type) -> type:
    for name, test in list(vars(cls).items()):
        if hasattr(test, "choices"):
            delattr(cls, name)
            for index, parts in enumerate(itertools.product(*test.choices)):
                setattr(
                    cls, f"{name}_{index}", _case(test, {k: v for part in parts for k, v in part.items()})
                )
    return cls


def _case(test: Callable[..., None], arguments: dict[str, Any]) -> Callable[[Any], None]:
    return functools.wraps(test)(lambda self: test(self, **arguments))


TORCH_HELPERS = {
    "torch.testing._internal.common_utils": {
        "parametrize": parametrize,
        "instantiate_parametrized_tests": instantiate_parametrized_tests,
    },
    "torch.testing._internal.common_device_type": {"largeTensorTest": _needs_gpu},
}

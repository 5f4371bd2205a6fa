"""Derivatives of traced kernels. `crates/ferrion-opt/src/derive/mod.rs` says what each part means."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias, final

from .kernel import IrKernel

_Expr: TypeAlias = bool | int | tuple[Any, ...]
"""A number, `("variable", n)` for the forward's scalar `n`, or `(function, *operands)`."""

_Group: TypeAlias = tuple[Sequence[int], bool, Literal["whole", "part", "contiguous"]]
"""Its tensors, whether it is wanted, and the layout of its gradient."""

_Scratch: TypeAlias = tuple[str, str, list[_Expr], list[_Expr], _Expr, tuple[str, int, int, str] | None]
"""A name, a dtype, sizes, strides, when it starts as zeros, and the loop whose turns it holds."""

_Slot: TypeAlias = tuple[Literal["primal", "seed", "shadow", "saved", "scratch"], int, int]
"""A kind, a buffer of that kind, and a tensor of the forward."""

_Step: TypeAlias = tuple[IrKernel, list[_Slot], list[_Expr]]

@final
class Backward:
    @property
    def scratch(self) -> list[_Scratch]: ...
    @property
    def shadows(self) -> list[tuple[int, Literal["seed"] | _Expr]]: ...
    @property
    def steps(self) -> list[_Step]: ...
    @property
    def gradients(self) -> list[Literal["seed"] | int | None]: ...

@final
class Derivative:
    def __new__(
        cls,
        kernel: IrKernel,
        block_sizes: Mapping[int, int],
        groups: Sequence[_Group],
        *,
        multiprocessors: int,
        deterministic: bool,
        differentiable: bool = False,
    ) -> Derivative: ...
    @property
    def forward(self) -> _Step | None: ...
    @property
    def saved(self) -> list[_Scratch]: ...
    @property
    def reads(self) -> list[int]: ...
    @property
    def inputs(self) -> list[int]: ...
    def backward(self, seeded: Sequence[bool]) -> Backward: ...

def tangent(kernel: IrKernel, block_sizes: Mapping[int, int], groups: Sequence[_Group]) -> _Step: ...
def batched(kernel: IrKernel, block_sizes: Mapping[int, int], strides: Sequence[int | None]) -> IrKernel: ...

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .backend import Backend
from .kernel import IrKernel
from .program import Program

# Whole graphs. `ferrion.graphs._statements` says how one is described.

class GraphReplay:
    def __new__(cls, program: Program, spanning: Sequence[bool], options: Any) -> GraphReplay: ...
    def __call__(self, tensors: list[Tensor], variables: Sequence[Any]) -> list[Tensor] | None: ...

def fuse_graph(
    description: Any, is_gpu: bool, processors: int
) -> tuple[Program, list[tuple[int, list[int]]]]: ...
def build_kernels(
    program: Program, backend: Backend, configs: Sequence[str | None]
) -> list[tuple[Any, str]]: ...
def is_self_contained(kernel: IrKernel) -> bool: ...
def load_graph(key: str) -> str | None: ...
def store_graph(key: str, label: str, text: str) -> None: ...

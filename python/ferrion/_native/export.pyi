from collections.abc import Sequence
from typing import Any

from .kernel import IrKernel

def free_scalars(kernel: IrKernel) -> list[int]: ...
def export_files(
    name: str, notes: list[str], parameters: Sequence[Any], workspace_bytes: int, steps: Sequence[Any]
) -> tuple[str, str, str, list[str]]: ...

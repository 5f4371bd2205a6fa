from collections.abc import Sequence

from .builder import Builder, Value

AMD_TARGETS: list[str]
"""The GPUs of AMD that Triton can be printed and compiled for without being here."""

def stop_triton() -> None: ...
def triton_dtype(dtype: str) -> str: ...
def snippet(
    builder: Builder,
    source: str,
    function: str,
    tensors: Sequence[int],
    arguments: Sequence[Value],
    like: Sequence[Value],
) -> list[Value]: ...

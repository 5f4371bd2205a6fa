from collections.abc import Callable, Sequence
from typing import Any

from ..exc import Location

# Programs. `ferrion._record.recording` says how expressions, views and steps are spelled.

class Program:
    def __new__(
        cls,
        name: str,
        variables: Sequence[tuple[str, str]],
        buffers: Sequence[tuple[str, Any, bool]],
        parameters: Sequence[tuple[str, Any]],
        conditions: Sequence[tuple[Any, Location | None]],
        steps: Sequence[tuple[Any, Location | None]],
        results: Sequence[Any],
    ) -> Program: ...
    @staticmethod
    def parse(text: str) -> Program: ...
    def with_lines(self) -> str: ...
    @property
    def kernel_names(self) -> list[str]: ...

def observe_launches(observer: Callable[..., bool] | None) -> Callable[..., bool] | None: ...

from collections.abc import Callable
from typing import Any

class Replayer:
    def __init__(
        self, function: Callable[..., Any], settings: Callable[[], object], recorder: Callable[..., Any]
    ) -> None: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

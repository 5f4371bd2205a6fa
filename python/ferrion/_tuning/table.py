from .._table import parse_tensor

__all__ = ["parse_tensor"]

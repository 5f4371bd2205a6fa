"""PyTorch's functions on blocks. Importing this package fills the registry.

Parameters keep PyTorch's names, since users pass them by keyword.
"""

from . import (
    bessel,
    creation,
    elementwise,
    joining,
    layers,
    losses,
    moving,
    ordering,
    polynomials,
    products,
    reductions,
    shapes,
)

__all__ = [
    "bessel",
    "creation",
    "elementwise",
    "joining",
    "layers",
    "losses",
    "moving",
    "ordering",
    "polynomials",
    "products",
    "reductions",
    "shapes",
]

"""The ranges of values that `hl.register_tunable` takes."""

from .config_fragment import (
    BooleanFragment,
    ConfigSpecFragment,
    EnumFragment,
    IntegerFragment,
    PowerOfTwoFragment,
)

__all__ = ["BooleanFragment", "ConfigSpecFragment", "EnumFragment", "IntegerFragment", "PowerOfTwoFragment"]

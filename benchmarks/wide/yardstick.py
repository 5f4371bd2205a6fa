"""The kernels of `workloads.py`, on which the compiler was developed, and their variants."""

import workloads

from .common import Workload

DSL = globals().get("DSL", "ferrion")
_VARIANTS = {each.name for each in workloads.MORE}

WORKLOADS = [
    Workload(
        name,
        "variants" if name in _VARIANTS else "yardstick",
        (own.kernel,),
        lambda make, own=own: own.inputs(make.device),
        own.torch,
        flops=own.flops,
        unit="int8" if "fp8" in name else "bf16",
        # Helion leaves the whole of an fp8 sum to the tensor cores.
        settings={"fast_math": True} if (name, DSL) == ("fp8_linear", "ferrion") else {},
    )
    for name, own in workloads.load(DSL).items()
]

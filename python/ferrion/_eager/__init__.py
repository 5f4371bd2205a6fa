"""The eager mode, which runs a kernel's Python tile by tile on real values.

It is the tracer with the joins left out. The same rewritten code calls the same builder, and each instruction
is run as it is made. So it keeps the language's rules without a second copy of them.
"""

from .call import eager_host

__all__ = ["eager_host"]

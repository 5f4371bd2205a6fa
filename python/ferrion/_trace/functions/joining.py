import functools

from .library import call

stack, unbind = (functools.partial(call, name) for name in ("stack", "unbind"))

import functools

from .library import call

dot = functools.partial(call, "hl_dot")

import functools

from .library import call

unsqueeze = functools.partial(call, "unsqueeze")

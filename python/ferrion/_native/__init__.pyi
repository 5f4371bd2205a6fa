"""The compiled module's types, in one file for each part of `crates/ferrion-py`."""

from .backend import *  # noqa: F403
from .builder import *  # noqa: F403
from .derive import *  # noqa: F403
from .dispatch import *  # noqa: F403
from .export import *  # noqa: F403
from .graph import *  # noqa: F403
from .kernel import *  # noqa: F403
from .machine import *  # noqa: F403
from .program import *  # noqa: F403
from .ranks import *  # noqa: F403
from .replay import *  # noqa: F403
from .triton import *  # noqa: F403
from .tuning import *  # noqa: F403

"""Found as `helion` once this folder is on `sys.path`. It puts Ferrion's aliases in its own place."""

import sys

from ferrion.compat._aliases import modules

sys.modules.update(modules())

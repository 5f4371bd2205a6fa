import pytest
import torch
from ferrion import _debug


@pytest.fixture(autouse=True)
def _fresh_compiler_and_exact_convolutions():
    torch.compiler.reset()
    with torch.backends.cudnn.flags(allow_tf32=False):
        yield


@pytest.fixture
def quick(device):
    """For tests of what a graph means, which need not wait for a C compiler."""
    with _debug.engine("interpreter" if device == "cpu" else "native"):
        yield

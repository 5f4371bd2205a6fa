"""Tests take their device from FERRION_TEST_DEVICE, and never touch the user's cache."""

import os

import pytest
import torch
from ferrion import _debug

DEVICE = os.environ.get("FERRION_TEST_DEVICE", "cpu")
os.environ.setdefault("FERRION_VERIFY_PASSES", "1")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if "FERRION_CACHE_DIR" not in os.environ:
            patch.setenv("FERRION_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _same_random_numbers():
    torch.manual_seed(0)


@pytest.fixture
def device():
    return DEVICE


@pytest.fixture(params=["native", "interpreter", "sm_80", "sm_90"] if DEVICE == "cpu" else ["native"])
def engine(request):
    """Runs a test on each way to run a kernel: the device itself, the interpreter and both simulators."""
    with _debug.engine(request.param):
        yield request.param


@pytest.fixture
def native():
    """Runs a test on the device itself, whatever FERRION_INTERPRET and FERRION_SIMULATE say."""
    with _debug.engine("native"):
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FERRION_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"

"""Tests and times candidate kernels in worker processes."""

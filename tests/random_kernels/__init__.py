"""Random kernels, checked against plain PyTorch on every engine. `docs/testing.md` says how to run them."""

"""Puts a kernel directory through BackendBench's own loader and evaluator, which must be importable.

ferrion ops export --backend builtin exported
python operators_backendbench.py exported [--device cpu|cuda] [--dtype float32]
"""

from __future__ import annotations

import argparse
import os
import sys

import torch
from BackendBench.backends import DirectoryBackend
from BackendBench.eval import eval_one_op
from BackendBench.suite import OpInfoTestSuite


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()
    backend = DirectoryBackend(options.directory)
    print(f"{len(backend.compiled_kernels)} of {len(os.listdir(options.directory))} kernels were loaded")
    operators, groups, results = set(), 0, []
    for group in OpInfoTestSuite("opinfo", options.device, getattr(torch, options.dtype)):
        if group.op in backend:
            tests = group.correctness_tests, group.performance_tests
            results += eval_one_op(group.op, backend[group.op], *tests)[2]
            operators.add(group.op)
            groups += 1
    failures = [result for result in results if not result.is_correct]
    for failure in failures:
        print(failure.op_name, failure.args, failure.error_msg)
    print(
        f"{len(failures)} of {len(results)} tests failed, in {groups} groups for {len(operators)} operators"
    )
    return 1 if failures or not results else 0


if __name__ == "__main__":
    sys.exit(main())

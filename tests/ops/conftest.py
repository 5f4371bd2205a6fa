import contextlib
import textwrap

import pytest
from ferrion.ops._directory import attempt_file
from ferrion.ops._judge.evaluation import Limits, bench_for

HEADER = "import ferrion\nimport ferrion.language as hl\nimport ferrion.ops\nimport torch\n"


@pytest.fixture(scope="session")
def _benches():
    with contextlib.ExitStack() as stack:
        yield stack, {}


@pytest.fixture
def bench(_benches, device):
    """One worker for all the tests, since each start imports PyTorch."""
    stack, made = _benches
    if device not in made:
        made[device] = stack.enter_context(bench_for(device, Limits(memory_bytes=1 << 31)))
    return made[device]


@pytest.fixture
def write_kernel(tmp_path):
    """Saves a candidate, in which `ENTRY` stands for the entry point's name."""

    def write(name, *parts, attempt=1, header=HEADER):
        file = attempt_file(tmp_path / "kernels", name, attempt)
        file.parent.mkdir(parents=True, exist_ok=True)
        source = header + "".join(map(textwrap.dedent, parts))
        file.write_text(source.replace("ENTRY", f"{file.parent.name}_kernel_impl"))
        return file

    return write

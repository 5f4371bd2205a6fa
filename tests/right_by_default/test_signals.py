"""Ctrl-C stops a CPU kernel, and a signal that the user handles harms nothing."""

import subprocess
import sys

KERNEL = """
import os, signal, threading, time
import ferrion, ferrion.language as hl, torch

@ferrion.kernel(config=ferrion.Config(block_sizes=[16]), static_shapes=False)
def churn(x, turns):
    for t in hl.tile(x.size(0)):
        value = x[t]
        for _ in range(turns):
            value = torch.cos(value)
        x[t] = value
    return x
"""


def run(script, tmp_path, monkeypatch):
    for name in ("FERRION_SIMULATE", "FERRION_INTERPRET"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("FERRION_CACHE_DIR", str(tmp_path))
    path = tmp_path / "script.py"
    path.write_text(KERNEL + script)
    command = [sys.executable, "-W", "error::ferrion.exc.BaseWarning", path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, start_new_session=True)
    assert done.returncode == 0, done.stderr


def test_ctrl_c_stops_a_kernel_between_programs(tmp_path, monkeypatch):
    """Each call would take hours. The first signal's handler launches a kernel itself, and returns."""
    script = """
def first(*_):
    small.append(churn(torch.zeros(1 << 16), 1))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()

churn(torch.zeros(1 << 16), 1)
for threads in (1, 2):
    torch.set_num_threads(threads)
    x, small = torch.zeros(1 << 24), []
    signal.signal(signal.SIGINT, first)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        churn(x, 1_000_001)
    except KeyboardInterrupt:
        assert x[-1] == 0 and small[0].eq(1).all()
    else:
        raise AssertionError("it ran to its end")
assert churn(torch.zeros(40), 1).eq(1).all()
"""
    run(script, tmp_path, monkeypatch)


def test_a_handled_signal_to_the_process_group_spares_the_compiler(tmp_path, monkeypatch):
    script = """
signal.signal(signal.SIGINT, lambda *_: None)
done = threading.Event()

def pester():
    while not done.wait(0.002):
        os.killpg(0, signal.SIGINT)

threading.Thread(target=pester, daemon=True).start()
assert churn(torch.zeros(40), 1).eq(1).all()
done.set()
assert "vf32" in churn.bind((torch.zeros(40), 1)).to_code()
"""
    run(script, tmp_path, monkeypatch)

"""A typing mistake in a setting or on the command line gets the nearest right name."""

import ferrion
import pytest
from ferrion import exc
from ferrion._cli import main


def test_a_mistyped_setting():
    with pytest.raises(TypeError, match="Did you mean 'static_shapes'"):
        ferrion.Settings(static_shape=False)
    with pytest.raises(TypeError, match="Did you mean 'fast_math'"):
        ferrion.Settings().fastmath = True


@pytest.mark.parametrize(
    ("name", "typed", "meant"), [("codegen", "tritn", "triton"), ("autotune_effort", "quik", "quick")]
)
def test_a_mistyped_value(name, typed, meant, monkeypatch):
    with pytest.raises(exc.InvalidSetting, match=f"Did you mean '{meant}'"):
        ferrion.Settings(**{name: typed})
    monkeypatch.setenv(f"FERRION_{name.upper()}", typed)
    with pytest.raises(exc.InvalidSetting, match=f"Did you mean '{meant}'"):
        ferrion.Settings()


def test_a_mistyped_variable(monkeypatch, caplog):
    monkeypatch.setenv("FERRION_AUTOTUNE_EFORT", "none")
    monkeypatch.setenv("FERRION_DATA_DIR", "here")
    monkeypatch.setattr(ferrion._log.logger, "handlers", [caplog.handler])
    ferrion.Settings()
    assert "Did you mean 'FERRION_AUTOTUNE_EFFORT'" in caplog.text
    assert "DATA_DIR" not in caplog.text


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("docter", "doctor"),
        ("doctor --ful1", "--full"),
        ("explain kernels.py --arg5 float32[8]", "--args"),
        ("explain kernels.py --args float32[8] --target gfx924", "gfx942"),
        ("explain kernels.py --args float32[8] --show sorce", "source"),
    ],
)
def test_a_mistyped_argument(typed, meant, capsys):
    with pytest.raises(SystemExit):
        main(typed.split())
    assert f"Did you mean '{meant}'" in capsys.readouterr().err

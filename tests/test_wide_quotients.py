"""The setting `wide_quotients`, which keeps the digits that Triton's division of 16-bit floats has."""

import ferrion
import ferrion.language as hl
import torch
from ferrion.compat._aliases import modules


def scales(x):
    out = torch.empty([3, x.size(0)], device=x.device)
    for t in hl.tile(x.size(0)):
        scale = x[t] / 448
        out[0, t] = scale
        out[1, t] = (scale * 3)[None, :].float().sum(0)
        out[2, t] = (x[t].float() / 7).to(x.dtype)
    return out


def test_a_quotient_is_widened_unrounded_but_a_cast_still_rounds(device):
    x = torch.randn(37, device=device).bfloat16()
    wide, rounded = x.float() / 448, (x.float() / 7).bfloat16().float()
    got = ferrion.kernel(scales, autotune_effort="none", wide_quotients=True)(x)
    torch.testing.assert_close(got, torch.stack([wide, wide * 3, rounded]))
    torch.testing.assert_close(ferrion.kernel(scales, autotune_effort="none")(x)[0], wide.bfloat16().float())


def test_helions_decorator_has_it_on_even_through_a_settings_object(device):
    helion, x = modules()["helion"], torch.randn(37, device=device).bfloat16()
    for settings in [{}, helion.Settings().to_dict()]:
        got = helion.kernel(**settings | {"autotune_effort": "none"})(scales)(x)
        torch.testing.assert_close(got[0], x.float() / 448)


def test_a_quotient_keeps_its_digits_through_a_branch(device):
    @ferrion.kernel(autotune_effort="none", wide_quotients=True)
    def group_scales(x, limit, as_powers):
        out = torch.empty(x.size(0), device=x.device)
        for t in hl.tile(x.size(0)):
            scale = x[t, :].abs().amax(-1).clamp(min=1e-10) / limit
            if as_powers:
                scale = torch.exp2(torch.ceil(torch.log2(scale)))
            out[t] = scale
        return out

    x = torch.randn(37, 5, device=device).bfloat16()
    expected = x.float().abs().amax(-1) / 448
    torch.testing.assert_close(group_scales(x, 448.0, False), expected)
    torch.testing.assert_close(group_scales(x, 448.0, True), expected.log2().ceil().exp2())

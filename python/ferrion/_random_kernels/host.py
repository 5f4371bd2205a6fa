"""Host code around the root loop. Most of it shows if it runs twice, or not at all."""

from __future__ import annotations

import re

from .case import Line, render
from .scope import Scope

EFFECTS = [
    "effects.count += 1",
    "effects.log.append(effects.count)",
    "effects.log.append(int(torch.randint(1000, [], generator=generator, device='cpu')))",
]

COPIES = [
    "{0}.clone()",
    "{0}.contiguous()",
    "{0}.flip(0)",
    "{0}.roll(1, -1)",
    "{0}[None].squeeze(0)",
    "{0}.transpose(0, -1).contiguous().transpose(0, -1)",
    "{0}.reshape(-1).view({0}.shape)",
    "torch.empty_like({0}).copy_({0})",
    "torch.cat([{0}, {0}.flip(0)])[{0}.size(0) :]",
    "torch.zeros_like({0})",
    "{0}.new_full({0}.shape, 1)",
    "torch.ones({0}.shape, dtype={0}.dtype, device={0}.device)",
]
"""Each has the shape of a tensor and keeps to the range of its values, which always holds 0 and 1."""

UPDATES = ["{0}.copy_({0}.roll(1, 0))", "{0}[:1].zero_()", "{0}[-1:] = 1", "{0}.fill_(1)"]


class HostCode(Scope):
    def host_code(self, loops: list[Line]) -> tuple[list[Line], list[Line]]:
        """The lines before the root loop, and those after it."""
        if self.chance(0.6):
            return [], []
        words = set(re.findall(r"\w+", render(loops)))
        specs = [spec for spec in self.tensors if spec.name in words and spec.shape and spec.high > 0]
        specs = [spec for spec in specs if not spec.dtype.startswith("float8")]
        before, after = self.choices(EFFECTS, k=self.randrange(3)), self.choices(EFFECTS, k=self.randrange(2))
        for spec in self.sample(specs, min(len(specs), self.randint(1, 3))):
            # The reference's tensors are wrapped, so that they index as the language does.
            tensor, is_writable = f"{spec.name}«.tensor»", 0 not in spec.strides
            if is_writable and self.chance(0.4):
                self.choice([before, before, after]).append(self.choice(UPDATES).format(tensor))
                continue
            if is_writable:
                before.append(f"{(kept := self.name('kept'))} = {tensor}")
                after.append(f"{kept}.copy_({tensor}.roll(1, 0))")
            before.append(f"{spec.name} = «Host(»{self.choice(COPIES).format(tensor)}«)»")
        if specs and self.chance(0.5):
            after.append(f"return {self.choice(specs).name}«.tensor».double() + 1")
        return list(map(Line, before)), list(map(Line, after))

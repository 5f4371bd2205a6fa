"""A call that launches nothing still gives its results their nodes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from .. import _autograd
from .._guards import follow
from .._host import HostCode, Site
from .._kernel import Kernel
from .._record import Launch, Recorder, Step


class WithNodes(Recorder):
    kernel: Kernel[Any]

    def run(self, code: HostCode, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self._call = _autograd.Call()
        self._has_begun = False
        try:
            return super().run(code, args, kwargs)
        finally:
            self._call.finish()

    def size_at(self, site: Site) -> int:
        return self.values.size(site)

    def add(self, step: Step) -> None:
        super().add(step)
        if isinstance(step, Launch) and step.code:
            tensors = [follow(path, step.inputs) for path in step.trace.tensors]
            self._has_begun |= any(each.requires_grad for each in tensors)
            if self._has_begun:
                sizes = {each[0]: self.size_at(Site(*each)) for each in step.trace.kernel.sites()}
                loop = _autograd.unlaunched_loop(self.kernel, step.trace, step.root, sizes)
                self._call.launch(loop, tensors, step.scalars)

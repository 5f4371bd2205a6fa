"""Records a call as a program: its allocations, fills, launches and other operators."""

from .recorder import DispatchMode, HostValues, Recorder
from .recording import Allocate, Buffer, Fill, Launch, Operator, Recording, Step, View

__all__ = ["Allocate", "Buffer", "DispatchMode", "Fill", "HostValues", "Launch", "Operator", "Recorder"]
__all__ += ["Recording", "Step", "View"]

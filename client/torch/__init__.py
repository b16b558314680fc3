"""PyTorch's way in: the backend behind `torch.compile(module, backend="zyxc")`, and `save`."""

from zyxc import _check_machine

_check_machine()

from zyxc.torch._backend import backend  # noqa: E402
from zyxc.torch._save import save  # noqa: E402

__all__ = ["backend", "save"]

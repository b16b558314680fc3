"""PyTorch's way in: the backend behind `torch.compile(module, backend="zyxc")`, and `save`."""

from zyxc.torch._backend import backend
from zyxc.torch._save import save

__all__ = ["backend", "save"]

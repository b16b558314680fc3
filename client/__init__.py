"""An optimizing tensor compiler that runs as a service. This is also the array API namespace of `Tensor`.

It is a facade: it imports the parts, and no part imports it.
"""

import sys as _sys
from importlib import import_module as _import_module
from typing import TYPE_CHECKING

if _sys.platform != "win32":
    # Now, since a fork may come while another thread is still loading the first name that it uses.
    _import_module("zyxc.server.system.forks")

_MODULES = {
    "Error": "zyxc.compiler.ir.errors",
    "Graph": "zyxc._api.graph",
    "Profile": "zyxc._profile.profile",
    "Program": "zyxc._api.program",
    "QuantizedArray": "zyxc._quantized.array",
    "Rule": "zyxc._jit.rule",
    "Size": "zyxc._jit.declared",
    "Tape": "zyxc._tensor.autodiff.tape",
    "Tensor": "zyxc._tensor.tensor",
    "__version__": "zyxc.server.system.version",
    "compile": "zyxc._api.compile",
    "cond": "zyxc._tensor.control_flow",
    "custom_call": "zyxc._tensor.foreign_calls",
    "custom_vjp": "zyxc._tensor.transforms.custom_vjp",
    "grad": "zyxc._tensor.autodiff.grad",
    "jacobian": "zyxc._tensor.transforms.linearize",
    "jit": "zyxc._jit.function",
    "jvp": "zyxc._tensor.transforms.linearize",
    "labelled": "zyxc._plans.label",
    "load": "zyxc._api.load",
    "quantize": "zyxc._quantized.rounding",
    "scan": "zyxc._tensor.control_flow",
    "stop_gradient": "zyxc._tensor.autodiff.grad",
    "value_and_grad": "zyxc._tensor.autodiff.grad",
    "vjp": "zyxc._tensor.transforms.linearize",
    "vmap": "zyxc._tensor.transforms.vmap",
    "while_loop": "zyxc._tensor.control_flow",
}
_INNER_NAMES = {"Graph": "UserGraph"}
_FAMILIES = ("creation", "elementwise", "reductions", "manipulation", "networks", "sets", "data_types")
"""The modules of `zyxc._array_api` whose `__all__` make up the array namespace."""
_NAMESPACES = ("fft", "linalg", "nn", "optim", "random")
_EXTRAS = ("onnx",)
"""Namespaces that need an extra, and so stay out of `import *`."""


if TYPE_CHECKING:
    from zyxc._api.compile import compile as compile
    from zyxc._api.graph import UserGraph
    from zyxc._api.load import load as load
    from zyxc._api.program import Program as Program
    from zyxc._array_api.creation import *  # noqa: F403
    from zyxc._array_api.data_types import *  # noqa: F403
    from zyxc._array_api.elementwise import *  # noqa: F403
    from zyxc._array_api.manipulation import *  # noqa: F403
    from zyxc._array_api.networks import *  # noqa: F403
    from zyxc._array_api.reductions import *  # noqa: F403
    from zyxc._array_api.sets import *  # noqa: F403
    from zyxc._jit.declared import Size as Size
    from zyxc._jit.function import jit as jit
    from zyxc._jit.rule import Rule as Rule
    from zyxc._plans.label import labelled as labelled
    from zyxc._profile.profile import Profile as Profile
    from zyxc._quantized.array import QuantizedArray as QuantizedArray
    from zyxc._quantized.rounding import quantize as quantize
    from zyxc._tensor.autodiff.grad import grad as grad
    from zyxc._tensor.autodiff.grad import stop_gradient as stop_gradient
    from zyxc._tensor.autodiff.grad import value_and_grad as value_and_grad
    from zyxc._tensor.autodiff.tape import Tape as Tape
    from zyxc._tensor.control_flow import cond as cond
    from zyxc._tensor.control_flow import scan as scan
    from zyxc._tensor.control_flow import while_loop as while_loop
    from zyxc._tensor.foreign_calls import custom_call as custom_call
    from zyxc._tensor.tensor import Tensor as Tensor
    from zyxc._tensor.transforms.custom_vjp import custom_vjp as custom_vjp
    from zyxc._tensor.transforms.linearize import jacobian as jacobian
    from zyxc._tensor.transforms.linearize import jvp as jvp
    from zyxc._tensor.transforms.linearize import vjp as vjp
    from zyxc._tensor.transforms.vmap import vmap as vmap
    from zyxc.compiler.ir.errors import Error as Error
    from zyxc.server.system.version import __version__ as __version__

    Graph = UserGraph
else:
    # Names load on first use, so that a process pays only for the parts that it needs.
    def __getattr__(name):
        if name == "__all__":
            return __dir__()
        if name != "Error" and not name.startswith("_"):
            _import_module("zyxc._machine").check_machine()
        if name in _NAMESPACES or name in _EXTRAS:
            return _import_module(f"zyxc.{name}")
        if name in _MODULES:
            module = _import_module(_MODULES[name])
        elif (module := next((x for x in _families() if name in x.__all__), None)) is None:
            raise AttributeError(f"module 'zyxc' has no attribute {name!r}")
        value = globals()[name] = getattr(module, _INNER_NAMES.get(name, name))
        return value

    def __dir__():
        return sorted([*_MODULES, *_NAMESPACES, *(name for x in _families() for name in x.__all__)])

    def _families():
        return (_import_module(f"zyxc._array_api.{family}") for family in _FAMILIES)


del TYPE_CHECKING

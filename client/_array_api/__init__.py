"""The functions of the `zyxc` namespace, on Tensors. `nn`, `optim` and `random` take them from here.

The dtypes stay in `data_types`, since to name bfloat16 loads a library.
"""

from zyxc._array_api.creation import *  # noqa: F403
from zyxc._array_api.data_types import astype as astype
from zyxc._array_api.elementwise import *  # noqa: F403
from zyxc._array_api.manipulation import *  # noqa: F403
from zyxc._array_api.networks import *  # noqa: F403
from zyxc._array_api.reductions import *  # noqa: F403

"""The devices of one compile, and all that is known of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf

from zyxc.compiler.placement import Homes
from zyxc.compiler.placing.link import ASSUMED_LINK, Link
from zyxc.compiler.search.catalog import Catalog
from zyxc.compiler.target import Device, Target

USABLE_MEMORY = 0.9
"""Of a GPU's. The rest is for the driver, and for the gaps in an arena."""


@dataclass(frozen=True)
class Site:
    target: Target
    catalogs: Mapping[Device, Catalog]
    homes: Homes
    link: Link = ASSUMED_LINK

    @property
    def gpu_room(self) -> float:
        return USABLE_MEMORY * self.target.gpu_bytes or inf

    def destination(self, output: int) -> Device:
        """The outputs beyond the graph's own are the scalars of checks, which the CPU tests."""
        return self.homes.outputs[output] if output < len(self.homes.outputs) else "cpu"

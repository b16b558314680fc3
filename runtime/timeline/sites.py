"""Lists the places in a plan's call that launch something."""

from collections.abc import Sequence

from zyxc.compiler.plan import DRIVER_PREFIX, Address, Plan, Provenance, Space, Step, Transfer
from zyxc.runtime.timeline.events import LaunchSite


class PlanSites:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        # By identity: two steps may be equal, since the arena's memory is used again.
        self._steps = {id(step): self._of_step(n, step) for n, step in enumerate(plan.call.steps)}
        addresses = (at for step in plan.call.steps for at in step.args)
        self.driven = {
            at: self._of_address(at) for at in addresses if at.space in (Space.KERNEL, Space.CALLEE)
        }
        """By the address that the driver is given. A plan has at most one driver."""
        self.all = [*self._steps.values(), *self.driven.values()]

    def of(self, step: Step | Transfer) -> LaunchSite:
        return self._steps[id(step)]

    def _of_step(self, number: int, step: Step | Transfer) -> LaunchSite:
        if isinstance(step, Transfer):
            name = "upload" if step.target.device == "cuda" else "download"
            return LaunchSite(name, "transfer", "cuda", Provenance())
        code, provenance = self._plan.kernels[step.kernel], _known(self._plan.debug.steps, number)
        is_driver = code.name.startswith(DRIVER_PREFIX)
        return LaunchSite(code.name, "driver" if is_driver else "kernel", code.device, provenance)

    def _of_address(self, at: Address) -> LaunchSite:
        provenance = _known(self._plan.debug.driven, at.offset)
        if at.space is Space.CALLEE:
            return LaunchSite(self._plan.callees[at.position].name, "call", "cpu", provenance)
        code = self._plan.kernels[at.position]
        return LaunchSite(code.name, "kernel", code.device, provenance)


def _known(provenances: Sequence[Provenance], number: object) -> Provenance:
    return provenances[number] if isinstance(number, int) and 0 <= number < len(provenances) else Provenance()

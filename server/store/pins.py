"""Finds the pinned plan of a request in a user's cache, whichever build of zyxc or server made it."""

from collections import Counter
from dataclasses import replace

from zyxc.compiler.ir.errors import BadInputError
from zyxc.compiler.plan import Plan
from zyxc.compiler.plan.file import decode_saved
from zyxc.server.store.cache_key import CacheKey
from zyxc.server.store.plan_cache import PlanCache
from zyxc.server.system.log import warn_once


def find_pinned(plans: PlanCache, key: CacheKey) -> tuple[str, Plan] | None:
    """The id and the plan. Of several, the latest pin counts. One that cannot run is told of, and left as it is."""
    for id in plans.pinned():
        try:
            # A plan's id cannot tell, since it is a digest of its compiler too. This spares decoding the others.
            if key.graph.encode() not in (data := plans.path(id).read_bytes()):
                continue
            plan, _ = decode_saved(data)
        except FileNotFoundError:
            continue
        except (OSError, BadInputError) as error:
            _warn_unused(id, str(error))
            continue
        if key.matches(plan):
            if isinstance(plan, Plan):
                plans.note_use(id)
                return id, plan
            _warn_unused(id, "its kernels were made for another release of zyxc")
    return None


def warn_of_outdated_pins(plans: PlanCache, key: CacheKey, new: Plan) -> None:
    """After a miss. A new release may make another graph of the same program, and that shares only its signature."""
    for id in plans.pinned():
        try:
            old, _ = decode_saved(plans.path(id).read_bytes())
        except (OSError, BadInputError):
            continue
        its_key = replace(key, graph=old.hash)
        is_anothers = old.hash != key.graph and its_key.id != id and its_key.matches(old)
        fits = Counter(x.type for x in old.inputs) <= Counter(x.type for x in new.inputs)
        if is_anothers and fits and old.outputs == new.outputs:
            _warn_unused(id, "another build or a server made it, for a graph that differs from this one")


def _warn_unused(id: str, cause: str) -> None:
    warn_once(
        f"the pinned plan {id:.12} is not used, since {cause}. It is kept until `zyxc cache unpin {id:.12}`"
    )

"""What timing one runner on one workload found."""

import statistics
from dataclasses import dataclass, field


@dataclass
class Result:
    error: float | None = None
    """The largest relative error among the outputs."""
    rounds: list[float] = field(default_factory=list)
    """The median seconds of a call, in each round."""
    failure: str | None = None

    @property
    def seconds(self) -> float | None:
        return statistics.median(self.rounds) if self.rounds and not self.failure else None

"""Times a search from outside, and tells by its progress how much of that went to tuning."""

import time

TUNING_STAGES = ("timing ", "trying ")
"""How the compiler begins to report each stage that only a budget pays for."""


class SearchClock:
    def __init__(self) -> None:
        self._started = self._stage_started = time.monotonic()
        self._is_tuning = False
        self.tuning_seconds = 0.0
        """Of the stages that have ended."""

    @property
    def seconds(self) -> float:
        """Up to the start of the present stage."""
        return self._stage_started - self._started

    def enter(self, stage: str) -> None:
        now = time.monotonic()
        if self._is_tuning:
            self.tuning_seconds += now - self._stage_started
        self._stage_started, self._is_tuning = now, stage.startswith(TUNING_STAGES)

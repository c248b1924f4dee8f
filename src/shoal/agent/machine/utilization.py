"""How busy a node's cards are. The head hears of it only when it has changed by enough to matter."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from shoal.model.messages.devices import BUSY_PERCENT, CardUse

_SAMPLES = 5  # NVML's own figure covers a second at most, and training pauses between steps
_PERCENT_STEP = 5
_MEMORY_STEP = 256 * 2**20


class Meter:
    def __init__(self, nvml: Any, handles: Mapping[int, object]) -> None:
        self._nvml = nvml
        self._handles = handles
        self._samples: list[dict[int, int]] = []
        self._told: dict[int, CardUse] | None = None

    def reset(self) -> None:
        """The next sample is reported at once."""
        self._told = None

    def sample(self) -> dict[int, CardUse] | None:
        """What to report, by place, if anything."""
        self._samples.append(now := {})
        for place, handle in self._handles.items():
            with suppress(self._nvml.NVMLError):  # a MIG instance, for one, cannot say
                now[place] = self._nvml.nvmlDeviceGetUtilizationRates(handle).gpu
        if self._told is not None and len(self._samples) < _SAMPLES:
            return None
        samples, self._samples = self._samples, []
        uses = {}
        for place, handle in self._handles.items():
            seen, memory = [sample[place] for sample in samples if place in sample], None
            with suppress(self._nvml.NVMLError):
                memory = self._nvml.nvmlDeviceGetMemoryInfo(handle).used
            uses[place] = CardUse(round(sum(seen) / len(seen)) if seen else None, memory)
        if self._told is not None and not any(_differs(use, self._told[place]) for place, use in uses.items()):
            return None
        self._told = uses
        return uses


def _differs(new: CardUse, old: CardUse) -> bool:
    if new.utilization is None or old.utilization is None:
        if new.utilization != old.utilization:
            return True
    elif abs(new.utilization - old.utilization) >= _PERCENT_STEP or (
        (new.utilization >= BUSY_PERCENT) != (old.utilization >= BUSY_PERCENT)
    ):
        return True
    return abs((new.memory or 0) - (old.memory or 0)) >= _MEMORY_STEP

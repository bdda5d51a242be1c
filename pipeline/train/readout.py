"""Getting a step's numbers and its duration to the host without making the device wait."""

import resource
import sys
import time

import torch
from torch import Tensor


def peak_memory(device: torch.device) -> int:
    """In bytes: of a GPU's tensors, or of this whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Moment:
    """When the device has done all that was queued so far."""

    def __init__(self, device: torch.device) -> None:
        self._time = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event is not None:
            self._event.record()

    def seconds_since(self, earlier: "Moment") -> float:
        """Waits for this moment to come."""
        if self._event is None or earlier._event is None:
            return self._time - earlier._time
        self._event.synchronize()
        return earlier._event.elapsed_time(self._event) / 1000


class Readout:
    def __init__(self, values: Tensor, start: Moment) -> None:
        self._values = torch.empty(values.shape, dtype=values.dtype, pin_memory=values.is_cuda)
        self._values.copy_(values, non_blocking=True)
        self._start, self.end = start, Moment(values.device)

    def read(self) -> tuple[list[float], float]:
        seconds = self.end.seconds_since(self._start)
        return self._values.tolist(), seconds

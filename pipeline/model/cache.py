"""What decoding remembers of earlier tokens. The caller owns it; modules hold no state."""

import torch
from torch import Tensor, nn


class Cache:
    """Buffers of `capacity` slots, one for each thing that a module asks to remember."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0  # slots filled by earlier forward passes; the model advances it
        self.buffers: dict[tuple[nn.Module, str], Tensor] = {}

    def slots(self, time: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """The slots of `time` new tokens, and all those that `extend` will return."""
        slots = torch.arange(self.length + time, device=device)
        return slots[self.length :], slots

    def advance(self, time: int) -> None:
        self.length += time

    def extend(self, owner: nn.Module, name: str, new: Tensor) -> Tensor:
        """Store `new`, whose last but one axis is time, and return it after all that came before."""
        if (owner, name) not in self.buffers:
            self.buffers[owner, name] = new.new_zeros(*new.shape[:-2], self.capacity, new.shape[-1])
        buffer = self.buffers[owner, name]
        end = self.length + new.shape[-2]
        buffer[..., self.length : end, :] = new
        return buffer[..., :end, :]

    def recent(self, owner: nn.Module, new: Tensor, count: int) -> Tensor:
        """Store `new`, which is (rows, time, channels), and return it after at most `count` earlier slots."""
        return self.extend(owner, "inputs", new)[:, -(new.shape[1] + count) :]

    def resized(self, capacity: int) -> "Cache":
        """A cache of another capacity that holds the filled slots."""
        if capacity == self.capacity and self.length:
            return self
        other = Cache(capacity)
        if self.length:
            for (owner, name), buffer in self.buffers.items():
                other.extend(owner, name, buffer[..., : self.length, :])
            other.length = self.length
        return other

    def select(self, rows: Tensor) -> None:
        """Keep these rows, in this order. With no more rows than before, the buffers stay where they are."""
        moved = (rows != torch.arange(len(rows), device=rows.device)).nonzero()[:, 0]
        sources = rows[moved]
        for key, buffer in self.buffers.items():
            filled = buffer[..., : self.length, :]
            if len(rows) > len(buffer):
                self.buffers[key] = buffer.new_zeros(len(rows), *buffer.shape[1:])
                self.buffers[key][..., : self.length, :] = filled.index_select(0, rows)
            else:
                filled.index_copy_(0, moved, filled.index_select(0, sources))
                self.buffers[key] = buffer if len(rows) == len(buffer) else buffer[: len(rows)]


class FixedCache(Cache):
    """A filled cache's buffers, for steps of one token in which no shape or Python value ever changes.

    The caller writes each step's slot into the tensor `slot`, and passes positions, so that the empty slots are masked.
    """

    def __init__(self, filled: Cache, slot: Tensor) -> None:
        super().__init__(filled.capacity)
        self.buffers, self.slot = filled.buffers, slot

    def slots(self, time: int, device: torch.device) -> tuple[Tensor, Tensor]:
        return self.slot, torch.arange(self.capacity, device=device)

    def advance(self, time: int) -> None:
        pass

    def extend(self, owner: nn.Module, name: str, new: Tensor) -> Tensor:
        buffer = self.buffers[owner, name]
        buffer[..., self.slot, :] = new
        return buffer

    def recent(self, owner: nn.Module, new: Tensor, count: int) -> Tensor:
        slots = self.slot + torch.arange(-count, 1, device=new.device)
        return self.extend(owner, "inputs", new)[:, slots.clamp(min=0)]

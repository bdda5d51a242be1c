"""What decoding remembers of earlier tokens. The caller owns it; modules hold no state."""

from torch import Tensor, nn


class Cache:
    """Buffers of `capacity` slots, one for each thing that a module asks to remember."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0  # slots filled by earlier forward passes; the model advances it
        self.buffers: dict[tuple[nn.Module, str], Tensor] = {}

    def extend(self, owner: nn.Module, name: str, new: Tensor) -> Tensor:
        """Store `new`, whose last but one axis is time, and return it after all that came before."""
        if (owner, name) not in self.buffers:
            self.buffers[owner, name] = new.new_zeros(*new.shape[:-2], self.capacity, new.shape[-1])
        buffer = self.buffers[owner, name]
        end = self.length + new.shape[-2]
        buffer[..., self.length : end, :] = new
        return buffer[..., :end, :]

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
        """Keep these rows, in this order. With as many rows as before, the buffers stay where they are."""
        for (owner, name), buffer in self.buffers.items():
            filled = buffer[..., : self.length, :][rows]
            if len(rows) != len(buffer):
                buffer = self.buffers[owner, name] = buffer.new_zeros(len(rows), *buffer.shape[1:])
            buffer[..., : self.length, :] = filled

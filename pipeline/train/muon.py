"""Muon: momentum, orthogonalised. Each matrix has one rank that works out its update and holds its state."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from pipeline.train.cost import MUON_BATCH_ELEMENTS
from pipeline.train.parallel import local

# Five quintic Newton-Schulz steps, with the coefficients of "The Polar Express" (Amsel et al., 2025).
NEWTON_SCHULZ = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)
NEURON_BETA = 0.9
TINY = 1e-20


def orthogonalize(x: Tensor) -> Tensor:
    """Move every singular value of each matrix near 1. The largest must be below 1."""
    tall = x.shape[1] > x.shape[2]
    for a, b, c in NEWTON_SCHULZ:
        gram = x.mT @ x if tall else x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, polynomial, beta=a) if tall else torch.baddbmm(x, polynomial, x, beta=a)
    return x


def direction(gradient: Tensor, average: Tensor, neuron_square: Tensor, momentum: Tensor, dtype: torch.dtype) -> Tensor:
    """The update for a stack of whole matrices. It advances `average` and `neuron_square`."""
    rows, columns = gradient.shape[1:]
    average.lerp_(gradient, 1 - momentum)
    ahead = gradient.lerp(average, momentum)  # Nesterov's
    update = orthogonalize((ahead / (1.02 * ahead.norm(dim=(1, 2), keepdim=True) + TINY)).to(dtype)).float()
    # Orthogonalising evens out the shorter side only; a running second moment evens out the neurons of the longer.
    neuron_square.lerp_(update.square().mean(dim=2 if rows >= columns else 1, keepdim=True), 1 - NEURON_BETA)
    update = update * (neuron_square + TINY).rsqrt()
    return (update * (math.sqrt(rows) / (update.norm(dim=(1, 2), keepdim=True) + TINY))).to(dtype)


def descend(weights: list[Tensor], updates: Tensor, rate: Tensor, decay: float) -> None:
    for weight, update in zip(weights, updates, strict=True):
        # Decay only where the update already shrinks the weight.
        weight.sub_(rate * (update + decay * weight * (update * weight > 0)))


@dataclass
class Kernels:
    direction: Callable[..., Tensor]
    descend: Callable[..., None]


class MatrixBatch:
    """Matrices of one shape, dealt out to the ranks in runs of `each`; a step costs at most two collectives."""

    def __init__(self, matrices: dict[str, Tensor], group: dist.ProcessGroup | None) -> None:
        self.weights = list(matrices.values())
        self.group = group
        self.rank, self.ranks = (0, 1) if group is None else (group.rank(), group.size())
        self.sharded = isinstance(self.weights[0], DTensor)
        self.rows, self.columns = self.weights[0].shape
        self.each = math.ceil(len(matrices) / self.ranks)
        self.mine = slice(self.rank * self.each, (self.rank + 1) * self.each)
        self.owned = list(matrices)[self.mine]
        self.average = self._zeros(self.each, self.rows, self.columns)
        neurons = (self.rows, 1) if self.rows >= self.columns else (1, self.columns)
        self.neuron_square = self._zeros(self.each, *neurons)

    def _zeros(self, *shape: int) -> Tensor:
        return local(self.weights[0]).new_zeros(shape)

    def state(self) -> dict[str, Tensor]:
        kinds = {"average": self.average, "neuron_square": self.neuron_square}
        return {f"{kind}/{name}": stack[i] for kind, stack in kinds.items() for i, name in enumerate(self.owned)}

    def step(self, kernels: Kernels, rate: Tensor, decay: float, momentum: Tensor, dtype: torch.dtype) -> None:
        updates = kernels.direction(self._owned_gradients(), self.average, self.neuron_square, momentum, dtype)
        weights = [local(weight) for weight in self.weights]
        kernels.descend(weights, self._from_owners(updates)[: len(weights), : len(weights[0])], rate, decay)

    def _stack(self, weights: list[Tensor], count: int, rows: int) -> Tensor:
        """The gradients, padded with zeros."""
        stack = self._zeros(count, rows, self.columns)
        if gradients := [local(weight.grad) for weight in weights if weight.grad is not None]:
            torch._foreach_copy_(list(stack[: len(weights), : len(gradients[0])]), gradients)
        return stack

    def _owned_gradients(self) -> Tensor:
        if not self.sharded:
            return self._stack(self.weights[self.mine], self.each, self.rows)
        shards = self._exchange(self._stack(self.weights, self.ranks * self.each, math.ceil(self.rows / self.ranks)))
        return shards.unflatten(0, (self.ranks, self.each)).transpose(0, 1).flatten(1, 2)[:, : self.rows]

    def _from_owners(self, updates: Tensor) -> Tensor:
        """This rank's rows of every matrix's update."""
        if self.sharded:
            padded = torch.nn.functional.pad(updates, (0, 0, 0, -self.rows % self.ranks))
            return self._exchange(padded.unflatten(1, (self.ranks, -1)).transpose(0, 1).flatten(0, 1))
        if self.ranks == 1:
            return updates
        gathered = updates.new_empty(self.ranks * self.each, self.rows, self.columns)
        dist.all_gather(list(gathered.split(self.each)), updates.contiguous(), self.group)
        return gathered

    def _exchange(self, sent: Tensor) -> Tensor:
        received = torch.empty_like(sent, memory_format=torch.contiguous_format)
        dist.all_to_all_single(received, sent.contiguous(), group=self.group)
        return received


def batch_matrices(matrices: dict[str, Tensor], group: dist.ProcessGroup | None) -> list[MatrixBatch]:
    by_shape: dict[torch.Size, list[str]] = {}
    for name, weight in matrices.items():
        by_shape.setdefault(weight.shape, []).append(name)
    batches = []
    for shape, names in by_shape.items():
        most = max(1, MUON_BATCH_ELEMENTS // shape.numel()) * (1 if group is None else group.size())
        for start in range(0, len(names), most):
            batches.append(MatrixBatch({name: matrices[name] for name in names[start : start + most]}, group))
    return batches

"""A backend of torch.compile that moves each RMSNorm's weight into the matrices that read the norm's output.

(norm(x) * w) @ W.T equals norm(x) @ (W * w).T. In the second form the gradient of w comes from that of the matrix,
which spares the backward pass a trip over the activations. It rewrites the traced graph, so the model stays plain.
Where an edit, a hook or LoRA reads the norm's output in any other way, nothing matches and nothing changes.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx


def folding_inductor(traced: fx.GraphModule, inputs: list[Any]) -> Any:
    from torch._inductor import compile as inductor

    fold_norm_weights(traced)
    # At the default of 4, the rotation's gradient is stored in fp32 on its way to the QK-norm's.
    return inductor(traced, inputs, {"realize_reads_threshold": 16})


def fold_norm_weights(traced: fx.GraphModule) -> None:
    for module in traced.modules():  # activation checkpointing puts a block in a graph of its own
        if not isinstance(module, fx.GraphModule):
            continue
        graph = module.graph
        for norm in list(graph.nodes):
            for linear in (linears := _linears_after(norm)):
                with graph.inserting_before(linear):
                    folded = graph.call_function(torch.mul, (linear.args[1], norm.args[2]))
                    linear.update_arg(1, graph.call_method("to", (folded, _value(linear).dtype)))
            if linears:
                norm.update_arg(2, None)
        module.recompile()


def _linears_after(norm: Any) -> list[Any]:
    """Those that read an RMSNorm's output, if nothing else does and folding would pay."""
    if norm.target not in (torch.rms_norm, F.rms_norm) or len(norm.args) < 3 or norm.args[2] is None:
        return []
    output, *others = norm.users or [None]
    if others or output is None or output.target != "to" or output.args[0] is not norm:
        return []
    linears = list(output.users)
    if not all(each.target is F.linear and not each.kwargs and output not in each.args[1:] for each in linears):
        return []
    weight, rows = _value(norm.args[2]), sum(len(_value(each.args[1])) for each in linears)
    # Folding reads the matrices once more, so they must be smaller than the activations.
    pays = weight.requires_grad and rows <= math.prod(_value(norm).shape[:-1])
    return linears if pays and weight.ndim == 1 and all(_is_copy(each.args[1]) for each in linears) else []


def _is_copy(matrix: Any) -> bool:
    """The folded matrix is kept for the backward pass. That is free where a cast would be kept, so not under FSDP."""
    return matrix.target == "to" and _value(matrix.args[0]).dtype != _value(matrix).dtype


def _value(node: Any) -> torch.Tensor:
    return node.meta["example_value"]

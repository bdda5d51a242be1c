"""Initial values with which a new model already copies from its context: after "A B ... A" it expects B.

Training finds this circuit, induction heads (Olsson et al., 2022), only after a plateau, since its parts are of little
use alone. Here it is written into ordinary weights, which then train as all others do.
"""

from typing import Any

import torch
from torch import Tensor

from data_prep.errors import require
from pipeline.model.attention import frequencies
from pipeline.model.gpt import GPT
from pipeline.train.parallel import first_row, local

MATRICES = ("query", "key", "value", "output")
FAST_ROTATION = 0.25  # radians for each position, which is enough to tell neighbours apart
# The gains of the circuit's matrices, and of the logit that a copied token gets.
PREVIOUS_QK, PREVIOUS_OV, INDUCTION_QK, INDUCTION_OV, COPY_LOGIT = 8.0, 2.5, 2.0, 2.0, 4.0


def add_induction_heads(model: GPT) -> None:
    """The first head of the first layer reads the previous token, and the last head of each later layer copies."""
    config, parts = model.config, dict[str, Any](model.named_children())
    size, half = config.head_size, config.head_size // 2
    matrices = {f"blocks.{n}.attention.{name}.weight" for n in range(config.layers) for name in MATRICES}
    require(
        matrices <= dict(model.named_parameters()).keys(),
        f"Induction heads are written into each layer's {', '.join(MATRICES)}, and this edited model lacks some. "
        "Add train.induction_heads=false existing=restart, and train the baseline without them too.",
    )
    # Orthogonal directions of the residual stream. Tokens are matched by `signature`, and copied by `content`.
    basis = torch.linalg.qr(torch.randn(config.width, 1 + 5 * half))[0].T
    constant, content, previous, copied = basis.split([1, size, half, size])
    signature = content[:half]

    embedding = local(model.embedding.weight)
    local(parts["head"].weight).add_(embedding @ (COPY_LOGIT / size * content.T @ copied).to(embedding))
    embedding.add_(config.width**0.5 * constant.to(embedding))  # it stands in for a bias of queries and keys

    # In the rotary pairs that turn fast, a constant query and a constant key agree best one position apart.
    angles = frequencies(config, torch.device("cpu"))
    fast = torch.nn.functional.normalize((angles > FAST_ROTATION).float(), dim=0)
    query, key = torch.cat([fast * angles.cos(), -fast * angles.sin()]), torch.cat([fast, 0 * fast])
    first, *later = (block.attention for block in parts["blocks"])
    _write(first.query.weight, PREVIOUS_QK * query[:, None] * constant)
    _write(first.key.weight, PREVIOUS_QK * key[:, None] * constant)
    _write(first.value.weight, PREVIOUS_OV * signature)
    _write(first.output.weight, PREVIOUS_OV * previous.T)

    # In the pairs that hardly turn, a token matches the positions that follow the same token, at any distance.
    quarter = half // 2
    for attention in later:
        for matrix, directions in ((attention.query, signature), (attention.key, previous)):
            _write(matrix.weight, INDUCTION_QK * directions[:quarter], row=-half - quarter)
            _write(matrix.weight, INDUCTION_QK * directions[quarter:], row=-quarter)
        _write(attention.value.weight, INDUCTION_OV * content, row=-size)
        _write(attention.output.weight, INDUCTION_OV / len(later) * copied.T, column=-size)


def _write(weight: Tensor, values: Tensor, row: int = 0, column: int = 0) -> None:
    """Overwrites the part of `weight` that begins at this row and column. Each rank writes the rows that it holds."""
    own = local(weight)[:, column:][:, : values.shape[1]]
    rows = torch.arange(len(values)) + row % len(weight) - first_row(weight)
    is_own = (rows >= 0) & (rows < len(own))
    own[rows[is_own]] = values[is_own].to(own)

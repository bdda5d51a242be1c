"""Bulk encoding by gigatoken, checked against tokenizers, whose ids are the truth."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from data_prep.errors import require
from data_prep.tokenizer import Tokenizer

PROBE = "It's  12345 or 6,7 <|endoftext|> <s>\n\n\tdéjà vu e\u0301 ﬁ 日本語 🙂\r\n  x = [1]  "
CHECKED_DOCUMENTS, CHECKED_CHARACTERS = 4, 2000  # of each range
REFERENCE_BATCH = 64


def load_gigatoken(tokenizer: Tokenizer) -> Any | None:
    """None for a tokenizer that gigatoken does not know, or gets wrong."""
    from gigatoken.gigatoken_rs import load_hf_json

    spec = json.loads(tokenizer.backend.to_str())
    # gigatoken would turn text that spells a control token into its id.
    spec["added_tokens"] = [token for token in spec["added_tokens"] if not token["special"]]
    try:
        fast = load_hf_json(json.dumps(spec))
    except (RuntimeError, ValueError):
        return None
    return fast if fast.encode(PROBE).tolist() == tokenizer.encode_documents([PROBE])[0] else None


class Encoder:
    def __init__(self, tokenizer: Tokenizer, use_gigatoken: bool) -> None:
        self.tokenizer = tokenizer
        self._fast = load_gigatoken(tokenizer) if use_gigatoken else None

    def encode(self, texts: Sequence[bytes]) -> list[np.ndarray]:
        if self._fast is None:
            batches = (texts[n : n + REFERENCE_BATCH] for n in range(0, len(texts), REFERENCE_BATCH))
            return [ids for batch in batches for ids in self._reference(batch)]
        sample = [text.decode()[:CHECKED_CHARACTERS] for text in texts[:: len(texts) // CHECKED_DOCUMENTS + 1]]
        for text, expected in zip(sample, self.tokenizer.encode_documents(sample), strict=True):
            require(
                self._fast.encode(text).tolist() == expected,
                f"gigatoken and tokenizers disagree on {text[:60]!r}. Run again with data.encoder=tokenizers.",
            )
        return list(map(self._fast.encode, texts))

    def _reference(self, texts: Sequence[bytes]) -> list[np.ndarray]:
        return [np.array(ids, np.uint32) for ids in self.tokenizer.encode_documents([text.decode() for text in texts])]

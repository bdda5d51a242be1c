"""The peers' side of benchmarks/data.py. It runs in their own environment, and prints the CPU-seconds of the work.

Imports and loading are left out of their time, and shuffling, indexes and compression are off.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any


def run_datatrove(scratch: Path, *stages: tuple[list[Any], int]) -> None:
    from datatrove.executor import LocalPipelineExecutor

    for number, (steps, tasks) in enumerate(stages):
        LocalPipelineExecutor(steps, tasks=tasks, workers=1, logging_dir=str(scratch / f"logs-{number}")).run()


def reader(corpus: Path) -> Any:
    from datatrove.pipeline.readers import JsonlReader

    return JsonlReader(str(corpus.parent), glob_pattern=corpus.name, add_file_path=False)


def datatrove(corpus: Path, tokenizer: Path, scratch: Path) -> Callable[[], None]:
    import datatrove.executor  # noqa: F401 - so that its import is not timed
    from datatrove.pipeline.tokens import DocumentTokenizer

    step = DocumentTokenizer(
        str(scratch / "out"),
        str(tokenizer / "tokenizer.json"),
        eos_token="<|endoftext|>",
        shuffle_documents=False,
        save_index=False,
        batch_size=100,  # as quick as its default of 10,000, in less memory
    )
    return partial(run_datatrove, scratch, ([reader(corpus), step], 1))


def tiktoken(corpus: Path, tokenizer: Path, scratch: Path) -> Callable[[], None]:
    import numpy as np
    import orjson
    from tiktoken import Encoding

    spec = json.loads((tokenizer / "tokenizer.json").read_bytes())
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    byte_of = {chr(byte): byte for byte in visible} | {chr(256 + n): byte for n, byte in enumerate(hidden)}
    ranks = {bytes(map(byte_of.__getitem__, token)): rank for token, rank in spec["model"]["vocab"].items()}
    pattern = spec["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"]
    encoding = Encoding("ours", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})

    def loop() -> None:
        with corpus.open("rb") as lines, (scratch / "out.bin").open("wb") as out:
            for line in lines:
                ids = encoding.encode_to_numpy(orjson.loads(line)["text"], disallowed_special=())
                out.write(b"\0\0" + ids.astype(np.uint16).tobytes())

    return loop


def minhash(corpus: Path, _: Path, scratch: Path, split_on_spaces: bool = False) -> Callable[[], None]:
    import datatrove.executor  # noqa: F401 - so that its import is not timed
    from datatrove.pipeline.dedup import minhash as steps
    from datatrove.pipeline.writers import JsonlWriter
    from datatrove.utils.word_tokenizers import WordTokenizer, load_word_tokenizer

    class Spaces(WordTokenizer):
        word_tokenize = sent_tokenize = span_tokenize = staticmethod(str.split)

    words = Spaces() if split_on_spaces else load_word_tokenizer("eng")
    words.word_tokenize("loads the model")
    signatures, buckets, clusters, out = (str(scratch / name) for name in ("signatures", "buckets", "clusters", "out"))
    return partial(
        run_datatrove,
        scratch,
        ([reader(corpus), steps.MinhashDedupSignature(signatures, language=words)], 1),
        ([steps.MinhashDedupBuckets(signatures, buckets, lines_to_buffer=-1)], steps.MinhashConfig().num_buckets),
        ([steps.MinhashDedupCluster(buckets, clusters, lines_to_buffer=-1)], 1),
        ([reader(corpus), steps.MinhashDedupFilter(clusters), JsonlWriter(out, "kept.jsonl", compression=None)], 1),
    )


PEERS = {
    "datatrove": datatrove,
    "tiktoken": tiktoken,
    "minhash": minhash,
    "minhash-spaces": partial(minhash, split_on_spaces=True),
}

if __name__ == "__main__":
    work = PEERS[sys.argv[1]](*map(Path, sys.argv[2:]))
    began = time.process_time()
    work()
    print(time.process_time() - began)

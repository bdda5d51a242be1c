"""The bounded sample that a tokenizer trains on: spread over all files, and free of held-out documents."""

import heapq
from collections.abc import Iterator, Sequence

from xxhash import xxh3_64_intdigest

from data_prep.cleaning import Cleaner
from data_prep.inputs import InputFile
from data_prep.ranges import spans
from data_prep.readers import file_documents
from data_prep.records import Documents, Reading
from data_prep.splitting import ALWAYS_HELD_OUT, HELD_OUT_BELOW

READ_ALL_BELOW = 1 << 29  # such a source gives the same sample in whatever form it is saved
PLACES = 64  # where a larger one is read
RANGE_BYTES = 1 << 22
MAX_CHARACTERS = 1 << 16  # of one document, so that a few long ones cannot fill the sample


def _candidates(files: Sequence[InputFile], reading: Reading, budget: int) -> Documents:
    if sum(file.likely_text_bytes for file in files) < READ_ALL_BELOW:
        for file in files:
            yield from file_documents(file, reading)
        return
    every = list(spans(files, reading, RANGE_BYTES))
    places = min(PLACES, len(every))
    for place in range(places):
        room = 2 * budget // places
        for document in (each for read in every[place * len(every) // places] for each in read()):
            yield document
            room -= min(len(document or ""), MAX_CHARACTERS)
            if room <= 0:
                break


def _hashed(documents: Documents, cleaner: Cleaner, for_training: bool) -> Iterator[tuple[int, str]]:
    for document in documents:
        if text := cleaner.clean(document, for_training)[1]:
            yield xxh3_64_intdigest(text.encode()), text[:MAX_CHARACTERS]


def training_sample(
    files: Sequence[InputFile], validation: Sequence[InputFile], reading: Reading, cleaner: Cleaner, budget: int
) -> list[str]:
    """The documents with the highest hashes, since those with the lowest are held out."""
    passed_over = {
        key for file in validation for key, _ in _hashed(file_documents(file, reading), cleaner, for_training=False)
    }
    heap: list[tuple[int, str]] = []
    size = floor = 0
    for key, text in _hashed(_candidates(files, reading, budget), cleaner, for_training=True):
        if key in passed_over or key <= floor:
            continue
        heapq.heappush(heap, (key, text))
        passed_over.add(key)
        size += len(text)
        while size - len(heap[0][1]) >= budget:
            floor, dropped = heapq.heappop(heap)
            passed_over.remove(floor)
            size -= len(dropped)
    heap.sort()
    if validation:
        return [text for _, text in heap]
    held_out = min(ALWAYS_HELD_OUT, len(heap) - 1)
    return [text for key, text in heap[held_out:] if key >= HELD_OUT_BELOW]

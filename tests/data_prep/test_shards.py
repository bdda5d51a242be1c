import json
import os
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_prep.errors import UserError
from data_prep.files import atomic_file, atomic_folder
from data_prep.shards import HEADER_BYTES, ShardSet, ShardWriter, TokenStream, id_dtype
from tests.data_prep.support import prepared, saved, sentences, texts_of


@given(
    vocab_size=st.sampled_from([65536, 65537, 70001]),
    writes=st.lists(st.lists(st.sampled_from([0, 1, 65535, 65536, 70000]), max_size=20), max_size=5),
    shard_tokens=st.integers(1, 30),
    data=st.data(),
)
def test_ids_read_back_unchanged_across_files(vocab_size, writes, shard_tokens, data, tmp_path_factory):
    folder, dtype = tmp_path_factory.mktemp("shards"), id_dtype(vocab_size)
    writer, expected = ShardWriter(folder, "train", dtype, shard_tokens), []
    for ids in ([each for each in ids if each < vocab_size] for ids in writes):
        writer.write(np.array(ids, np.int64))
        expected += ids
    paths = sorted(folder.iterdir())
    assert [each for path in paths for each in np.load(path).tolist()] == expected
    stream = TokenStream(paths, list(writer.shards.values()), dtype, start_id=0)
    start = data.draw(st.integers(0, len(expected)))
    count = data.draw(st.integers(0, len(expected) - start))
    assert stream.read(start, count).tolist() == expected[start : start + count]
    with pytest.raises(IndexError):
        stream.read(start, len(expected) - start + 1)


def test_offsets_past_32_bits(tmp_path):
    with (tmp_path / "sparse.npy").open("wb") as file:
        file.seek(HEADER_BYTES + 2 * (2**32 + 5))
        file.write(np.array([7, 65535], "<u2").tobytes())
    stream = TokenStream([tmp_path / "sparse.npy"] * 2, [2**32 + 7] * 2, np.dtype("<u2"), 0)
    assert stream.read(2**32 + 5, 3).tolist() == [7, 65535, 0]
    assert stream.read(2**33 + 12, 2).tolist() == [7, 65535]


def test_reading_leaves_no_file_open_and_documents_cross_blocks(tmp_path, monkeypatch):
    texts = sentences(40)
    shards = prepared(tmp_path, saved(tmp_path / "a.jsonl", texts), shard_tokens=50)
    monkeypatch.setattr("data_prep.shards.SCAN_TOKENS", 33)
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    assert sorted(texts_of(shards)) == sorted(texts)
    assert len(os.listdir("/dev/fd")) <= before  # noqa: PTH208


def test_a_moved_folder_opens_and_a_damaged_or_newer_one_is_refused(tmp_path):
    shards = prepared(tmp_path / "root", saved(tmp_path / "a.jsonl", sentences(40)))
    texts, moved = texts_of(shards), shutil.move(shards.path, tmp_path / "moved")
    shutil.rmtree(tmp_path / "root")
    assert texts_of(prepared(tmp_path / "root", moved)) == texts
    os.truncate(moved / "train-00000.npy", 200)
    with pytest.raises(UserError, match=r"train-00000\.npy is missing or has changed"):
        ShardSet.open(moved)
    (moved / "manifest.json").write_text(json.dumps(shards.manifest | {"format_version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        ShardSet.open(moved)


def test_a_failed_write_leaves_what_was_there(tmp_path):
    old = saved(tmp_path / "folder" / "file", b"old")
    with pytest.raises(KeyError), atomic_file(old) as file:
        file.write(b"new")
        raise KeyError
    with pytest.raises(KeyError), atomic_folder(old.parent) as folder:
        saved(folder / "file", b"new")
        raise KeyError
    assert sorted(tmp_path.rglob("*")) == [old.parent, old]
    assert old.read_bytes() == b"old"

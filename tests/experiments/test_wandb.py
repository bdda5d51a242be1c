import json
import socket

import pytest

from pipeline.experiments.wandb_log import WandbConfig, choose_mode
from tests.helpers import command, metrics, pretrain, small_run

AUTO = WandbConfig("auto", None, None, None, ())


def records(file):
    """An offline run's file, read as `wandb sync` would."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, offset, pending = file.read_bytes(), 7, b""
    while offset + 7 <= len(content):  # LevelDB's log format: blocks of 32 kB, each piece after a 7-byte header
        if (left := -offset % 32768) and left < 7:
            offset += left
        size, kind = int.from_bytes(content[offset + 4 : offset + 6], "little"), content[offset + 6]
        pending += content[offset + 7 : offset + 7 + size]
        offset += 7 + size
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(pending)
            pending = b""


def values(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_two_ranks_and_a_restart_from_an_older_checkpoint_make_one_run(shards, tmp_path, monkeypatch):
    for variable in ("WANDB_MODE", "WANDB_API_KEY"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "none"))
    words = small_run(tmp_path, shards, "name=run", "wandb.tags=[a]")
    first = command("pretrain", *words, "hardware.devices=2")
    assert first.returncode == 0, first.stderr
    assert "offline (no key" in first.stderr
    folder = tmp_path / "runs/run"
    (folder / "model").rename(tmp_path / "lost-model")
    (folder / "checkpoints/step-00000012").rename(tmp_path / "lost-checkpoint")
    result = json.loads(command("pretrain", *words, "json=true").stdout)

    pieces = [list(records(file)) for file in sorted(folder.glob("wandb/offline-run-*/*.wandb"))]
    starts = [record.run for piece in pieces for record in piece if record.HasField("run")]
    assert len(pieces) == 2
    assert {start.run_id for start in starts} == {json.loads((folder / "run.json").read_text())["wandb_id"]}
    assert (starts[0].display_name, starts[0].project, list(starts[0].tags)) == ("run", "gptpipe", ["a"])
    assert values(starts[0].config.update)["size.width"] == 32
    histories = [[values(record.history.item) for record in piece if record.HasField("history")] for piece in pieces]
    assert [[row["step"] for row in history] for history in histories] == [list(range(1, 13)), list(range(5, 13))]
    stored = metrics(tmp_path, "run")
    assert [row["step"] for row in stored] == list(range(1, 13))
    assert all(row.items() <= logged.items() for row, logged in zip(stored[4:], histories[1], strict=True))
    summary = values(item for record in pieces[1] if record.HasField("summary") for item in record.summary.update)
    assert (summary["val_loss"], summary["sample"]) == (result["val_loss"], result["sample"])


def test_a_key_without_a_route_means_offline(monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert choose_mode(AUTO) == ("offline", "no route to the server")


def test_a_key_and_a_route_mean_online(monkeypatch, tmp_path):
    import threading
    from http.server import BaseHTTPRequestHandler, HTTPServer

    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    (tmp_path / "netrc").write_text(f"machine 127.0.0.1 login user password {'0' * 40}")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        assert choose_mode(AUTO) == ("online", "")


@pytest.mark.parametrize("failing", ["init", "log"])
def test_a_failure_of_wandb_does_not_stop_the_run(failing, shards, tmp_path, monkeypatch, capsys):
    import wandb

    def fail(*_, **__):
        raise ConnectionResetError("the service died")

    monkeypatch.setattr(wandb if failing == "init" else wandb.Run, failing, fail)
    assert pretrain(tmp_path, shards, "wandb.mode=offline")["steps"] == 12
    assert capsys.readouterr().err.count("W&B failed") == 1

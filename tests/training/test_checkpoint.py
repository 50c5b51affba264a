import errno
import threading

import pytest
import torch

from sft.training.checkpoint import CheckpointWriter


def test_a_background_save_owns_its_snapshot_and_appears_only_when_whole(tmp_path):
    writer, go, seen = CheckpointWriter(background=True), threading.Event(), []
    live = {"state": [torch.ones(3)], "groups": [{"lr": 0.1}]}
    with writer.writing(tmp_path / "checkpoint-1") as folder:
        folder.mkdir()
        state = writer.snapshot(live)
        writer.later(lambda folder: go.wait() and torch.save(state, folder / "state.pt"))
    writer.then(lambda: seen.append((tmp_path / "checkpoint-1").exists()))
    live["state"][0].zero_()
    live["groups"][0]["lr"] = 0.2
    early = (tmp_path / "checkpoint-1").exists()
    go.set()
    writer.close()
    saved = torch.load(tmp_path / "checkpoint-1/state.pt")
    assert (early, seen, saved["state"][0].tolist(), saved["groups"]) == (False, [True], [1, 1, 1], [{"lr": 0.1}])


def test_a_failed_save_is_raised_leaves_nothing_and_stops_the_jobs_after_it(tmp_path):
    writer, ran = CheckpointWriter(background=True), []
    with writer.writing(tmp_path / "checkpoint-1") as folder:
        folder.mkdir()
        writer.later(lambda folder: (folder / "absent/file").touch())
    writer.then(lambda: ran.append("deleting the older checkpoint"))
    with pytest.raises(FileNotFoundError):
        writer.close()
    assert (list(tmp_path.iterdir()), ran) == ([], [])


def test_files_are_flushed_while_they_are_written_and_a_failure_of_that_fails_the_save(tmp_path, monkeypatch):
    writer, flushed = CheckpointWriter(background=True), threading.Event()

    def fail_once(descriptor):
        if not flushed.is_set():
            flushed.set()
            raise OSError(errno.EIO, "Linux reports this only once")

    monkeypatch.setattr("sft.training.checkpoint._SECONDS_BETWEEN_FLUSHES", 0.01)
    monkeypatch.setattr("sft.files.is_on_local_disk", lambda path: True)
    monkeypatch.setattr("os.fsync", fail_once)
    with writer.writing(tmp_path / "checkpoint-1") as folder:
        folder.mkdir()
        writer.later(lambda folder: (folder / "state.pt").touch() or flushed.wait(20) or pytest.fail("not flushed"))
    with pytest.raises(OSError, match="only once"):
        writer.close()
    assert list(tmp_path.iterdir()) == []

import os

from shmvec.ipc import linux
from shmvec.ipc.segment import fresh_name, sweep_names


def test_only_old_names_of_ours_are_swept(tmp_path, monkeypatch):
    monkeypatch.setattr(linux, "SHM_DIR", str(tmp_path))
    name, recent = fresh_name()[1:], fresh_name()[1:]
    for old in name, f"sem.{name}", "shmvec-notes":
        (tmp_path / old).touch()
        os.utime(tmp_path / old, (0, 0))
    (tmp_path / recent).touch()
    sweep_names()
    assert set(os.listdir(tmp_path)) == {recent, "shmvec-notes"}

"""A write never destroys what was at its path."""

import errno
import os
import stat

import pytest

from tnlearn.inputs.files import write_file


def test_a_read_only_file_is_refused(tmp_path):
    write_file(path := tmp_path / "new" / "file", b"old")
    path.chmod(0o444)
    with pytest.raises(PermissionError, match="read-only"):
        write_file(path, b"new")
    assert path.read_bytes() == b"old"


def test_a_link_and_the_permissions_stay(tmp_path):
    write_file(path := tmp_path / "file", b"old")
    path.chmod(0o600)
    (link := tmp_path / "link").symlink_to(path)
    write_file(link, b"new")
    assert link.is_symlink() and path.read_bytes() == b"new" and stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_fifo_is_written_through(tmp_path):
    os.mkfifo(path := tmp_path / "fifo")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_file(path, b"new")
        assert reader.read() == b"new" and path.is_fifo()


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_file(path := tmp_path / "file", b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        write_file(path, b"new")
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]

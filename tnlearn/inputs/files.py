"""Writing a file without losing the one that was there."""

import errno
import os
import stat
import uuid
from pathlib import Path


def write_file(path: Path, data: bytes) -> None:
    """Replace `path` in one step, so that a failure leaves the old file whole. Its folders are made.

    A link, a FIFO or a device is written through. A read-only file raises `PermissionError`.
    """
    if path.exists() and not path.is_file():
        path.write_bytes(data)
        return
    path = path.resolve()
    mode = stat.S_IMODE(path.stat().st_mode) if path.exists() else None
    # Renaming ignores the old file's permissions, and so does `os.access` for the superuser.
    if mode is not None and not (mode & 0o222 and os.access(path, os.W_OK)):
        raise PermissionError(errno.EACCES, "the file is read-only", str(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if mode is not None:
                draft.chmod(mode)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)

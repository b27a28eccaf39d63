"""Locks that a forked child can still take."""

import os
import threading


def fork_safe_lock() -> "threading.RLock":
    """A lock that `fork` waits for. A child would otherwise inherit it held, by a thread that it lacks."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):  # Windows has no fork
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock

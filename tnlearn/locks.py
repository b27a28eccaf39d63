"""The lock around compiling, which `fork` waits for.

A child would otherwise inherit a lock that is held by a thread that it lacks: this one, that of a module
half imported, or that of a `cached_property`.
"""

import os
import threading
from functools import cached_property
from typing import Any, TypeVar

T = TypeVar("T")

COMPILING = threading.RLock()
if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(
        before=COMPILING.acquire, after_in_parent=COMPILING.release, after_in_child=COMPILING.release
    )


class compiled_once(cached_property[T]):
    """A `cached_property` that is computed under `COMPILING`."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        with COMPILING:
            return super().__get__(instance, owner)

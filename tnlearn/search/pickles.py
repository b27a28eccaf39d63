"""How searchers and formulas are pickled: as a versioned plain form, which names no class of ours.

Pickles do name this module and its function `blank`, so those two never move.
"""

import sys
from types import ModuleType
from typing import Any, ClassVar

VERSION = 1

_KINDS: dict[str, type] = {}


def blank(kind: str, version: int) -> Any:
    """An object of that kind, for pickle to give its state to."""
    if version > VERSION:
        raise ValueError(f"this pickle has format {version}, from a later tnlearn; upgrade to open it")
    return object.__new__(_KINDS[kind])


class Stored:
    """A class that is declared with `kind="name"` pickles under that name. A user's subclass pickles as usual."""

    _kind: ClassVar[str]

    def __init_subclass__(cls, kind: str = "", **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._kind = kind
        if kind:
            _KINDS[kind] = cls

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self._kind:
            return super().__reduce_ex__(protocol)
        return blank, (self._kind, VERSION), self.__getstate__()


def moved(module: str, **classes: type) -> None:
    """Let the pickles of 1.0 and 1.1 find `classes` in the `module` that those releases had."""
    sys.modules[module] = ModuleType(module)
    vars(sys.modules[module]).update(classes)

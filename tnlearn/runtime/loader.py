"""From generated source to a module, with no file and so no race between processes."""

import hashlib
import linecache
import sys
import weakref
from collections.abc import Callable
from types import ModuleType

from tnlearn.locks import COMPILING

_LOADED: dict[str, weakref.ref[ModuleType]] = {}
_UNUSED: list[str] = []


def load(source: str, prepare: Callable[[ModuleType], None] | None = None) -> ModuleType:
    """Run `source`, which an emitter printed from the IR, as a module. It stays loaded while the result is kept.

    `prepare` may change the module's globals, once, before anything uses them.
    """
    # Triton confuses functions of the same module and name, so the name carries the hash.
    name = f"tnlearn_generated_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    with COMPILING:
        handle = _LOADED[name]() if name in _LOADED else None
        _unload_unused()
        if handle is None:
            # torch.compile finds the module in sys.modules, which keeps it alive. So callers get a copy.
            handle = ModuleType(name)
            vars(handle).update(vars(_run(name, source, prepare)))
            _LOADED[name] = weakref.ref(handle, lambda _: _UNUSED.append(name))
        return handle


def _run(name: str, source: str, prepare: Callable[[ModuleType], None] | None) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = filename = f"<{name}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    exec(compile(source, filename, "exec"), module.__dict__)  # noqa: S102
    if prepare:
        prepare(module)
    return module


def _unload_unused() -> None:
    """The garbage collector only lists these: it may run while something iterates over sys.modules."""
    while _UNUSED:
        name = _UNUSED.pop()
        if name in _LOADED and _LOADED[name]() is None:
            del _LOADED[name]
            sys.modules.pop(name, None)
            linecache.cache.pop(f"<{name}>", None)

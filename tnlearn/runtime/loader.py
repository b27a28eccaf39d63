"""From generated source to a module, with no file and so no race between processes."""

import hashlib
import linecache
import sys
from functools import cache
from types import ModuleType


@cache
def load(source: str) -> ModuleType:
    """Run `source`, which an emitter printed from the IR, as a module."""
    # Triton confuses functions of the same module and name, so the name carries the hash.
    name = f"tnlearn_generated_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    module = ModuleType(name)
    module.__file__ = filename = f"<{name}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    sys.modules[name] = module
    exec(compile(source, filename, "exec"), module.__dict__)  # noqa: S102
    return module

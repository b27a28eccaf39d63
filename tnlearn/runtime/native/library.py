"""From native source to machine code in this process, through a cache on disk."""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
import stat
import subprocess
import sys
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from tnlearn.errors import BackendError
from tnlearn.locks import COMPILING

MOST_FILES = 4096
"""The cache keeps this many libraries, of 2 to 40 KB each."""

# The kernels are vectorised already, and `build` optimises them once, after they are linked.
_NUMBA_SETTINGS = {"NUMBA_OPT": "0", "NUMBA_LOOP_VECTORIZE": "0", "OPENBLAS_NUM_THREADS": "1"}
_SHARE = 8000  # characters of source that are worth a process
_TOOLCHAIN = ("build", "maths", "memory", "records", "vectors")
_BUILD = """import runpy, sys
sys.modules["scipy"] = None  # Numba would load its BLAS, which no kernel calls
runpy.run_module("tnlearn.runtime.native.build", run_name="__main__")"""
_DIGEST = hashlib.sha256().digest_size
_loaded: weakref.WeakValueDictionary[str, Library] = weakref.WeakValueDictionary()
_latest: deque[Library] = deque(maxlen=64)  # these stay loaded a little longer than their last user


class Library:
    """Loaded machine code. Its addresses hold for as long as this object lives."""

    def __init__(self, code: bytes) -> None:
        llvm = _llvm()
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, entry: str) -> int:
        return self._engine.get_function_address(entry)


def load(*sources: str) -> list[Library]:
    """A library for each source, which an emitter printed from the IR. Those not on disk are compiled together."""
    with COMPILING:  # threads then compile nothing twice, and no fork finds LLVM's lock taken
        libraries = {source: found for source in sources if (found := _loaded.get(source))}
        codes = {source: _read(source) for source in sources if source not in libraries}
        for source, code in _compile([source for source, code in codes.items() if not code]).items():
            codes[source] = code
            _write(source, code)
        for source, code in codes.items():
            libraries[source] = _loaded[source] = Library(code)
            _latest.append(libraries[source])
    return [libraries[source] for source in sources]


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    home = home if os.path.isabs(home) else tempfile.gettempdir()  # a container's user may have no home
    return Path(os.environ.get("TNLEARN_CACHE_DIR") or Path(home, "tnlearn")) / f"native-{os.getuid()}"


@cache
def _llvm() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


@cache
def _processor() -> tuple[str, str]:
    return _llvm().get_host_cpu_name(), _llvm().get_host_cpu_features().flatten()


def target_machine() -> Any:
    name, features = _processor()
    return _llvm().Target.from_default_triple().create_target_machine(name, features, opt=2, jit=True)


@cache
def _toolchain() -> bytes:
    """All that machine code depends on, besides its source."""
    ours = [Path(__file__).with_name(f"{name}.py").read_bytes() for name in _TOOLCHAIN]
    return hashlib.sha256(repr((_processor(), _llvm().llvm_version_info, ours)).encode()).digest()


def _path(source: str) -> Path:
    return cache_folder() / f"{hashlib.sha256(_toolchain() + source.encode()).hexdigest()}.o"


def _seal(path: Path, code: bytes) -> bytes:
    """It covers the name too, so a file that was cut short or renamed is not run."""
    return hashlib.sha256(path.name.encode() + code).digest()


def _read(source: str) -> bytes:
    """The cached code; or nothing, if it is absent or damaged, or if another user could have written it."""
    path = _path(source)
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            ours = (
                stat.S_ISREG(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o022
            )
            content = file.read() if ours else b""
    except OSError:
        return b""
    return content[_DIGEST:] if content[:_DIGEST] == _seal(path, content[_DIGEST:]) else b""


def _write(source: str, code: bytes) -> None:
    path = _path(source)
    with contextlib.suppress(OSError):  # without a cache, the next process compiles again
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        status = path.parent.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid():
            return
        handle, draft = tempfile.mkstemp(".o", dir=path.parent)  # only its owner can read or write it
        with open(handle, "wb") as file:
            file.write(_seal(path, code) + code)
        os.replace(draft, path)
        files = list(path.parent.glob("*.o"))
        if len(files) > MOST_FILES:
            for old in sorted(files, key=os.path.getmtime)[: len(files) // 2]:
                old.unlink()


def _compile(sources: list[str]) -> dict[str, bytes]:
    """A process takes most of a second to start, so there is one for every few sources."""
    count = min(len(sources), os.cpu_count() or 1, 1 + sum(map(len, sources)) // _SHARE)
    shares: list[list[str]] = [[] for _ in range(count)]
    for source in sorted(sources, key=len, reverse=True):
        min(shares, key=lambda share: sum(map(len, share))).append(source)
    with contextlib.ExitStack() as stack:
        results = [stack.enter_context(_compiler(share)) for share in shares]
        return {
            source: code for share, result in zip(shares, results) for source, code in zip(share, result())
        }


@contextlib.contextmanager
def _compiler(sources: list[str]) -> Iterator[Callable[[], list[bytes]]]:
    """Start `build`, and give a function that waits for its machine code."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    path = [str(Path(__file__).parents[3]), *filter(None, sys.path)]
    environment |= {**_NUMBA_SETTINGS, "PYTHONPATH": os.pathsep.join(path)}
    command = [sys.executable, "-P", "-c", _BUILD]

    def result() -> list[bytes]:
        failed = child.wait()
        made.seek(0)
        said.seek(0)
        if failed:
            raise BackendError(
                "Numba could not compile the native route; TNLEARN_BACKEND=torch does without it. It said:\n"
                + said.read().decode(errors="replace")[-3000:]
            )
        return pickle.load(made)

    # Files, not pipes: a process that another thread forks meanwhile would hold a pipe open.
    with (
        tempfile.TemporaryFile() as given,
        tempfile.TemporaryFile() as made,
        tempfile.TemporaryFile() as said,
    ):
        pickle.dump(sources, given)
        given.seek(0)
        with subprocess.Popen(command, stdin=given, stdout=made, stderr=said, env=environment) as child:
            try:
                yield result
            finally:
                child.kill()

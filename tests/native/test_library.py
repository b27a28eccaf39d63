"""Compiling native source, and the cache on disk."""

import ctypes
import gc
import os
import weakref
from collections import deque

import pytest
import torch

import tnlearn
from tnlearn.compiler.backends.native import Tiling, terms_source
from tnlearn.runtime.native import library

SOURCE = """
from numba import types
from tnlearn.runtime.native.memory import entry

@entry(types.CPointer(types.int64))
def answer(out):
    out[0] = 42
"""


@pytest.fixture
def compiler():
    """The real one, in a child process."""


@pytest.fixture(scope="module")
def code():
    return library._compile([SOURCE])[SOURCE]


@pytest.fixture
def compiled(code, monkeypatch, tmp_path):
    """An empty cache, and the list of what is compiled from now on."""
    sources = []
    monkeypatch.setenv("TNLEARN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(library, "_latest", deque(maxlen=0))
    monkeypatch.setattr(library, "_compile", lambda new: sources.extend(new) or dict.fromkeys(new, code))
    return sources


def answer(source=SOURCE):
    (loaded,), out = library.load(source), ctypes.c_int64()
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(loaded.address("answer"))(ctypes.byref(out))
    return out.value


def test_code_is_compiled_once_and_freed_with_its_last_user(compiled):
    kept = weakref.ref(library.load(SOURCE)[0])
    gc.collect()
    assert kept() is None
    assert answer() == 42 and compiled == [SOURCE]


@pytest.mark.parametrize(
    "fault", ["cut short", "changed", "writable by others", "a link", "another user's", "a pipe"]
)
def test_a_file_that_cannot_be_trusted_is_not_run(compiled, fault, monkeypatch, tmp_path):
    answer()
    (file,) = library.cache_folder().iterdir()
    content = file.read_bytes()
    if fault == "cut short":
        file.write_bytes(content[:-9])
    elif fault == "changed":
        file.write_bytes(content[:200] + bytes([content[200] ^ 1]) + content[201:])
    elif fault == "writable by others":
        file.chmod(0o666)
    elif fault == "a link":
        file.symlink_to(file.rename(tmp_path / "elsewhere"))
    elif fault == "a pipe":
        file.unlink()
        os.mkfifo(file, 0o600)
    else:
        monkeypatch.setattr(library, "cache_folder", lambda: file.parent)
        monkeypatch.setattr(os, "getuid", lambda: file.stat().st_uid + 1)
    assert answer() == 42 and compiled == [SOURCE] * 2


def test_a_cache_that_cannot_be_written_does_no_harm(compiled, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be")
    assert answer() == 42


def test_the_cache_is_bounded(compiled, monkeypatch):
    monkeypatch.setattr(library, "MOST_FILES", 4)
    assert all(answer(f"{SOURCE}# {i}") == 42 for i in range(12))
    assert 0 < len(list(library.cache_folder().iterdir())) <= 4


def test_the_child_compiles_the_mathematics_too():
    """The other tests compile in their own process, which has SciPy and all of tnlearn loaded."""
    source = terms_source(tnlearn.compile("erf(x)").description, tiling := Tiling(8, 32))
    loaded = library.Library(library._compile([source])[source])
    x, y = torch.randn(2, tiling.rows, dtype=torch.float64)
    expand = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)(loaded.address("expand"))
    expand(x.data_ptr(), y.data_ptr(), 0, 1, 1, tiling.rows)
    torch.testing.assert_close(y, x.erf())


def test_a_failed_compile_gives_the_cause_and_the_remedy(monkeypatch, tmp_path):
    (tmp_path / "numba.py").write_text("raise ImportError('Numba needs another NumPy')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(tnlearn.BackendError, match=r"(?s)TNLEARN_BACKEND=torch.*another NumPy"):
        library.load(SOURCE + "# never compiled")


def test_nothing_is_written_through_a_link_in_place_of_the_folder(compiled, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    library.cache_folder().parent.mkdir()
    library.cache_folder().symlink_to(elsewhere)
    assert answer() == 42 and not list(elsewhere.iterdir())

"""Servers for the searches, and an environment without the keys of whoever runs the tests."""

import contextlib
import os

import pytest

from tests.search.server import Server


@pytest.fixture(autouse=True)
def _no_keys(monkeypatch):
    for name in list(os.environ):
        if name.endswith("_API_KEY") or name.startswith("OPENAI_"):
            monkeypatch.delenv(name)


@pytest.fixture
def serve():
    """serve(*script) starts a `Server`."""
    pytest.importorskip("openai")
    with contextlib.ExitStack() as stack:
        yield lambda *script: stack.enter_context(Server(*script))

"""Without CUDA, the Triton routes run in Triton's interpreter."""

import dataclasses
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is first imported

# Hundreds of expressions would each compile for a second. tests/native/ turns the route on again.
os.environ["TNLEARN_NATIVE"] = "0"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    if needed := item.get_closest_marker("gigabytes"):
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < needed.args[0] << 30:
            pytest.skip(f"needs {needed.args[0]} GiB of GPU memory")


@pytest.fixture(autouse=True)
def _quicker_interpreter(monkeypatch):
    """Its overflow checks feed an assertion that is off, and it patches the language anew for every helper."""
    from triton.runtime import interpreter

    builder, call = interpreter.interpreter_builder, interpreter.InterpretedFunction.__call__

    def quick_call(helper, *args, **kwargs):
        ours = helper.fn.__module__.startswith("tnlearn_generated")
        return helper.rewrite()(*args, **kwargs) if ours else call(helper, *args, **kwargs)

    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", quick_call)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def tf32():
    """Allow TF32 in matrix products, as a user would."""
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")

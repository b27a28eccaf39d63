"""What happens once: imports, compiles and first calls, each in a new process. And what the kernels compile to."""

import pytest
import torch

import tnlearn
from bench.measure import in_child

E = "x + x**2 + sin(x)"
FIRST_CALLS = {
    "nn.Linear": "torch.nn.Linear(64, 64).to(device)(sample(4096, 64)).sum().backward()",
    "TNLinear": "tnlearn.TNLinear(64, 64, E).to(device)(sample(4096, 64)).sum().backward()",
    "TNConv2d": "tnlearn.TNConv2d(8, 8, 3, symbolic_expression=E).to(device)(sample(8, 8, 32, 32)).sum().backward()",
    "TNLSTM": "tnlearn.TNLSTM(32, 32, symbolic_expression=E).to(device)(sample(32, 8, 32))[0].sum().backward()",
    "scikit-learn's MLP, one epoch": "from sklearn import neural_network; neural_network.MLPRegressor(max_iter=1).fit(X, y)",
    "MLPRegressor, one epoch": "tnlearn.MLPRegressor(E, max_iter=1, gpu=1 if device != 'cpu' else None).fit(X, y)",
    "VecSymRegressor": "tnlearn.VecSymRegressor(device=device).fit(X, y)",
}
SCRIPT = """
import json, time, torch, tnlearn
E, device = {expression!r}, {device!r}
X = torch.randn(600, 10).numpy()
y = (X**2).sum(1)
sample = lambda *shape: torch.randn(shape, device=device, requires_grad=True)
sample(1)
times = []
for _ in range(2):
    start = time.perf_counter()
    {call}
    sample(1).item()
    times.append(time.perf_counter() - start)
print(json.dumps(times))
"""


@pytest.mark.parametrize("name", FIRST_CALLS)
def test_first_call(record, device, name, tmp_path):
    script = SCRIPT.format(expression=E, device=device, call=FIRST_CALLS[name])

    def measure():
        first, second = in_child(script, TRITON_CACHE_DIR=str(tmp_path), TNLEARN_CACHE_DIR=str(tmp_path))
        return {name: {"first call, s": first, "second call, s": second}}

    record("Cold start: a new process after `import torch`, with an empty kernel cache", measure)


@pytest.mark.cpu
@pytest.mark.quick
def test_compile_to_source(record):
    script = """
import json, time
def milliseconds(function):
    start = time.perf_counter()
    function()
    return {"ms": 1e3 * (time.perf_counter() - start)}
def refuse(text):
    try:
        tnlearn.compile(text)
    except tnlearn.ExpressionError:
        return
    raise AssertionError
rows = {"import tnlearn": milliseconds(lambda: __import__("tnlearn"))}
import torch, tnlearn
for name, text in {
    "the first expression, with its imports": "x + x**2 + sin(x)",
    "a new expression of 3 terms": "x + x**3 + tanh(2*x)*exp(-x)",
    "a Fourier basis of 64 terms": " + ".join(f"sin({k}*x) + cos({k}*x)" for k in range(1, 33)),
}.items():
    rows[name] = milliseconds(lambda: tnlearn.compile(text).source)
rows["refusing 1,500 terms"] = milliseconds(lambda: refuse("+".join(f"sin({k}x)" for k in range(1, 1501))))
print(json.dumps(rows))
"""
    record("From an expression to its source", lambda: in_child(script))


@pytest.mark.cpu
def test_offline_compiles(record):
    def measure():
        return {
            f"{gpu} {width}x{width}": {
                name.removeprefix(
                    "linear_"
                ): f"{k.registers}, {k.spills}, {k.shared // 1024}, {k.tensor_cores}"
                for name, k in tnlearn.compile(E).resources(gpu, width, width, torch.bfloat16).items()
                if name.startswith("linear")
            }
            for gpu in ("sm_80", "sm_90", "sm_100")
            for width in (32, 128)
        }

    record("Offline compiles, bfloat16: registers, spilled bytes, shared KB, instruction", measure)

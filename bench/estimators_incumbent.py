"""The incumbent's MLPRegressor in a child process that stays alive, so that it can take turns in a race."""

import contextlib
import os
import subprocess
import sys

_SERVER = """
import contextlib, sys, numpy as np, tnlearn
assert not hasattr(tnlearn, "compile"), "this is not the incumbent"
path, expression, epochs, batch_size, device = sys.argv[1:]
X, y = np.load(path).values()
settings = {"max_iter": int(epochs), "batch_size": int(batch_size), "gpu": None if device == "cpu" else 0}
model = tnlearn.MLPRegressor(expression, mode="legacy", **settings)
for line in sys.stdin:
    with contextlib.redirect_stdout(sys.stderr):
        model.fit(X, y)
        model.predict(X)
    print("done", flush=True)
"""


@contextlib.contextmanager
def incumbent_regressor(folder, arrays, expression, epochs, batch_size, device):
    """Yields a function that has the child fit and predict, on the X and y of the .npz file `arrays`."""
    command = [
        sys.executable,
        "-P",
        "-c",
        _SERVER,
        *map(str, (arrays, expression, epochs, batch_size, device)),
    ]
    environment = {**os.environ, "PYTHONPATH": os.path.abspath(folder)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, cwd=arrays.parent, text=True, **pipes) as child:

        def fit():
            print(file=child.stdin, flush=True)
            assert child.stdout.readline() == "done\n", "the incumbent failed"

        yield fit

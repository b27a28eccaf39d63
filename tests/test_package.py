"""The package as users get it: built, installed away from the checkout, and imported."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import tnlearn

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    child = subprocess.run([sys.executable, *command], capture_output=True, text=True, **options)
    assert child.returncode == 0, child.stderr[-3000:]
    return child.stdout


def files(folder, pattern):
    return {path.relative_to(folder) for path in folder.rglob(pattern)}


def test_a_wheel_holds_everything_and_runs_elsewhere(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("tnlearn", "grammar", "kernels"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    run("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--target", site, source)
    shutil.rmtree(source)
    assert {path.name for path in site.iterdir()} == {"tnlearn", f"tnlearn-{tnlearn.__version__}.dist-info"}
    assert files(site / "tnlearn", "*.py") == files(ROOT / "tnlearn", "*.py")
    assert files(site / "tnlearn" / "kernels", "*.jinja") == files(ROOT / "kernels", "*.jinja")
    script = "import tnlearn; print(tnlearn.__file__); print(tnlearn.compile('x + sin(x)').source)"
    printed = run("-c", script, cwd=site)
    assert printed.startswith(str(site)) and "def linear_forward" in printed


def test_import_is_lazy():
    script = "import sys, tnlearn; print(*{'torch', 'sklearn', 'sympy', 'triton'} & set(sys.modules))"
    assert run("-c", script) == "\n"


def test_the_demo_shows_a_gain_for_every_seed(tmp_path):
    printed = run(ROOT / "examples" / "demo.py", cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(ROOT)})
    rows = re.findall(r"([\d,]+) parameters +test error by seed (.*) m ", printed)
    (our_size, ours), (their_size, theirs) = (
        (int(size.replace(",", "")), [float(error) for error in errors.split(", ")]) for size, errors in rows
    )
    assert our_size <= their_size and max(ours) < 0.8 * min(theirs)
    assert "def linear_forward" in printed and (tmp_path / "results" / "demo.png").exists()

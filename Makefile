PYTHON ?= python3
BIN := .venv/bin
READY := .venv/installed

.PHONY: demo test lint bench bench-quick gpu

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal -p no:benchmark

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# DATA=folder adds the accuracy tables; see docs/performance.md.
bench: $(READY) .venv/baselines
	PUBLISH=1 PYTHON=$(BIN)/python PYTHONPATH=.venv/baselines bench/run.sh results --incumbent .venv/incumbent $(if $(DATA),--data $(DATA) -m "")

bench-quick: $(READY)
	PYTHON=$(BIN)/python bench/run.sh results --quick

gpu: $(READY)
	PUBLISH=1 PYTHON=$(BIN)/python bench/gpu.sh results

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# The incumbent has our import name, so it gets a folder of its own. Neither folder may bring another torch.
.venv/baselines: bench/baselines.txt | $(READY)
	$(BIN)/python -m pip install --quiet --upgrade --target .venv/incumbent ipython requests
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target .venv/incumbent tnlearn==0.2.0 torchinfo h5py
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $@ --requirement bench/baselines.txt
	touch $@

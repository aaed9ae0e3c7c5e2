PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-unit test-floors lint benchmark gpu

demo: $(VENV)/.installed
	$(BIN)/dpaudit run

test: $(VENV)/.installed
	$(BIN)/pytest -q -n 2 --dist worksteal

test-unit: $(VENV)/.installed
	$(BIN)/pytest -q tests/unit

test-floors:
	.ci/floors

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.installed
	$(BIN)/python benchmarks/training.py

gpu: $(VENV)/.installed
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('Error: PyTorch sees no GPU.')"
	$(BIN)/pytest -q -m cuda tests/contract/test_devices.py
	$(BIN)/python benchmarks/gpu.py

# Torch goes first and pinned, so that no other package chooses a build for it.
$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt torch
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@

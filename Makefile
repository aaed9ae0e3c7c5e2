PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo install test test-slow test-unit test-floors manual lint benchmark gpu

demo: install
	$(BIN)/dpaudit run

install: $(VENV)/.for-users

test: $(VENV)/.installed
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"

test-slow: $(VENV)/.installed $(VENV)/libraries
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow

test-unit: $(VENV)/.installed
	$(BIN)/pytest -q tests/unit

test-floors:
	.ci/floors

manual: $(VENV)/.installed
	$(BIN)/python tests/manual.py

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.installed
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/zeroth_order.py
	$(BIN)/python benchmarks/language.py

gpu: $(VENV)/.installed
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('Error: PyTorch sees no GPU.')"
	$(BIN)/pytest -q -m cuda tests/contract/test_devices.py
	$(BIN)/python benchmarks/gpu.py

# The libraries that black-box checks are tried on. They need other versions than dpaudit's own.
$(VENV)/libraries: reports/black-box-scorecard/libraries.txt | $(VENV)/.for-users
	rm -rf $@
	$(BIN)/pip install -q --no-deps --target $@ -r $<

# Torch goes first and pinned, so that no other package chooses a build for it.
$(VENV)/.for-users: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt torch
	$(BIN)/pip install -q -c constraints.txt -e ".[opacus]"
	$(BIN)/python -m compileall -q dpaudit
	touch $@

$(VENV)/.installed: $(VENV)/.for-users
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@

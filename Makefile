PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
# Many tests wait for a process or a socket, so two workers would leave two cores half idle.
WORKERS ?= $(shell $(PYTHON) -c 'import os; print(max(4, os.cpu_count() or 1))')

# The tests start hundreds of processes, and without cached bytecode each compiles the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint chaos accuracy bench

demo: $(VENV)/installed
	$(BIN)/retryledger replay examples/incident/incident.log

test: $(VENV)/with-dev
	$(BIN)/python -m pytest -n $(WORKERS) -m "not slow" $(ARGS)

test-slow: $(VENV)/with-dev
	$(BIN)/python -m pytest -n auto -m slow $(ARGS)

lint: $(VENV)/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p retryledger
	$(BIN)/lint-imports
	$(BIN)/python tests/support/users_types.py

chaos: $(VENV)/with-dev
	$(BIN)/python tests/support/chaos.py $(ARGS)

accuracy: $(VENV)/with-dev
	$(BIN)/python tests/accuracy/score.py $(ARGS)

bench: $(VENV)/with-bench
	$(BIN)/python benchmarks/bench.py $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "needs Python 3.11 or newer: set PYTHON")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable .
	@touch $@

$(VENV)/with-%: $(VENV)/installed
	$(PIP) --editable '.[$*]'
	@touch $@

PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: run test chaos bench

run: $(VENV)/.demo
	$(BIN)/python -m app

test: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m compileall -q pseudocron  # tests start many processes, which may not write bytecode
	$(BIN)/pytest -q -n 4

chaos: $(VENV)/.dev
	$(BIN)/python -m tests.chaos --jobs 50000 --faults 200

bench: $(VENV)/.bench
	$(BIN)/python -m compileall -q pseudocron  # as pip does, or start-up times would include compiling
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	touch $@

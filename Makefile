PYTHON ?= python3
BIN := .venv/bin
DATA ?= $(firstword $(wildcard /usr/share/datasets/fashion-mnist) data)

.PHONY: demo test lint mutants bench
.DEFAULT_GOAL := demo

.venv/installed: pyproject.toml Makefile
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	@# The tests' reference accountant. Its pins would hold back attrs and typing-extensions for everything else.
	$(BIN)/python -m pip install --quiet --no-deps dp-accounting==0.7.0
	touch $@

demo: .venv/installed
	$(BIN)/lightning-unlearn demo

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

mutants: .venv/installed
	$(BIN)/python -m tools.mutants $(MUTANTS)

bench: .venv/installed
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	$(BIN)/python -m benchmarks.fine_tuning images --data "$(DATA)"
	$(BIN)/python -m benchmarks.headline --data "$(DATA)"

PYTHON ?= python3
BIN := .venv/bin
DATA ?= $(firstword $(wildcard /usr/share/datasets/fashion-mnist) data)

# The lowest releases that pyproject.toml allows, of the libraries whose insides we rely on.
OLDEST := $(shell sed -nE 's/^ +"(lightning|pytorch-lightning|opacus)>=([0-9.]+).*/\1==\2/p' pyproject.toml)

.PHONY: demo test slow oldest gpu-check lint docs mutants bench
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
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m "not slow"

slow: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m slow

.venv/oldest: .venv/installed
	rm -rf $@
	$(BIN)/python -m pip install --quiet --no-deps --target $@ $(OLDEST)

oldest: export PYTHONPATH := $(CURDIR):$(CURDIR)/.venv/oldest
oldest: export OMP_NUM_THREADS := 1
oldest: .venv/oldest
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal tests/contract/test_promises.py \
		tests/contract/test_rowless.py tests/hosts/test_namespaces.py tests/methods/private/test_row_gradients.py
	$(BIN)/python -m tests.hosts.late_import_script

gpu-check: .venv/installed
	@$(BIN)/python -m tools.gpu_check

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/mkdocs build

mutants: .venv/installed
	$(BIN)/python -m tools.mutants $(MUTANTS)

bench: .venv/installed
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	$(BIN)/python -m benchmarks.fine_tuning images --data "$(DATA)"
	$(BIN)/python -m benchmarks.headline --data "$(DATA)"

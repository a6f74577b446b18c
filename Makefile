# Each target sets up .venv first, if it needs to.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-arm test-windows lint bench gpu

demo: .venv/base
	$(BIN)/numbaformer demo

# The slowest files have few tests, so xdist's own order would leave them until last.
test: .venv/dev
	$(BIN)/python -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder

# These two install an emulator and a Python for it. docs/platforms.md says what they need.
test-arm:
	PYTHON=$(PYTHON) tests/platforms/arm.sh

test-windows:
	PYTHON=$(PYTHON) tests/platforms/windows.sh

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev
	$(BIN)/python -m bench.races.training
	$(BIN)/python -m bench.races.kernels

# This one installs nothing: it uses the Python on PATH, which must have PyTorch's CUDA build.
gpu:
	$(PYTHON) -m bench.gpu

.venv/base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q --no-compile -e .
	touch $@

.venv/dev: .venv/base
	$(BIN)/python -m pip install -q --no-compile -e ".[dev,cuda]"
	touch $@

# Each target sets up what it needs. For another Python: make test PYTHON=python3.12 VENV=.venv-3.12
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = JAX_PLATFORMS=cpu $(BIN)/pytest -q -n auto --maxprocesses 4

# `make gpu` installs nothing, so that it works with no network.
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
# XLA's GPU compiler has an environment of its own, since it must match its JAX exactly.
PLAN = .venv-gpu-plan

.PHONY: demo test test-slow lint bench gpu gpu-plan

demo: $(VENV)/core
	$(BIN)/python examples/demo.py

test: $(VENV)/dev
	$(PYTEST) -m "not slow" $(TESTS)

test-slow: $(VENV)/dev
	$(PYTEST) -m slow $(TESTS)

lint: $(VENV)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/dev
	$(BIN)/python -m benchmarks

gpu:
	$(GPU_PYTHON) -m pytest -q -n auto --maxprocesses 4 tests/test_gpu.py tests/test_state.py tests/test_streams.py
	$(GPU_PYTHON) -m benchmarks --gpu gpu.md

gpu-plan: $(PLAN)/ready
	JAX_PLATFORMS=cpu $(PLAN)/bin/python -m benchmarks.gpu_plan

$(PLAN)/ready: pyproject.toml
	$(PYTHON) -m venv $(PLAN)
	$(PLAN)/bin/pip install -q -e '.[gpu-plan]'
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e '.[dev]'
	touch $@

.PHONY: demo test test-all lint test-core bench bench-table sweep evidence notebooks

PYTHON ?= python3
BIN = .venv/bin
# The version that the figures in docs/ were measured with.
TORCH = torch==2.13.0

# DEMO_PYTHON names a Python that has the demo's packages already, such as one with JAX for a GPU.
demo: $(if $(DEMO_PYTHON),,.venv/demo-ready)
	$(or $(DEMO_PYTHON),$(BIN)/python) -m examples.demo $(DEMO_ARGS) $(if $(TEXT),"$(TEXT)")

test: lint test-core test-gpu-kernels

# Every combination of the tests that `make test` only samples, and the slow ones that it leaves out.
test-all:
	PYTEST_ADDOPTS=--whole-grids $(MAKE) test

lint: .venv/dev-ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test-core: .venv/dev-ready
	$(BIN)/pytest -q -n 2 --dist worksteal --ignore tests/dispatch
	JAX_NUM_CPU_DEVICES=8 $(BIN)/pytest -q -n 2 --dist worksteal tests/dispatch

bench: .venv/dev-ready
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.fidelity scratch

bench-table: .venv/dev-ready
	$(BIN)/python -m benchmarks.speed_table

sweep: .venv/dev-ready
	$(BIN)/python -m benchmarks.optax_sweep

evidence: .venv/dev-ready
	$(BIN)/python -m benchmarks.fidelity
	$(BIN)/python -m benchmarks.training

notebooks: .venv/dev-ready
	$(BIN)/jupyter execute --inplace notebooks/*.ipynb

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo-ready: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[demo]'
	touch $@

.venv/dev-ready: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet $(TORCH) --editable '.[dev]'
	touch $@

$(BIN)/uv: | .venv/dev-ready

include gpu.mk

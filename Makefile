PYTHON ?= python3
VENV ?= .venv
FUZZ ?= 50
MARKERS ?= not cuda_emulated and not mpi
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest --numprocesses=logical --dist=worksteal

# The tests start many processes, and without bytecode each would compile the whole package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-cuda test-mpi test-full fuzz lint benchmark

demo: $(VENV)/with-nothing
	@$(BIN)/miniflow demo

test: $(VENV)/with-test
	@$(PYTEST) -m "$(MARKERS)"

test-cuda: $(VENV)/with-test
	@$(PYTEST) -m cuda_emulated

test-mpi: $(VENV)/with-test
	@$(PYTEST) -m mpi

test-full: $(VENV)/with-test
	@MINIFLOW_TEST_FULL=1 $(PYTEST)

fuzz: $(VENV)/with-test
	@MINIFLOW_TEST_FUZZ=$(FUZZ) $(PYTEST) -m generated --timeout=0 -o faulthandler_timeout=0

lint: $(VENV)/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/with-peers
	@env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(SUITES)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/with-nothing: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

# The tests import few of their dependencies' modules, so Python compiles those on first use.
$(VENV)/with-test: PIP_FLAGS := --no-compile

$(VENV)/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(PIP_FLAGS) --editable '.[$*]'
	@touch $@

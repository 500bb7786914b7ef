PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-full lint benchmark

demo: .venv/with-nothing
	@$(BIN)/miniflow demo

test: .venv/with-test
	@$(BIN)/python -m pytest

test-full: .venv/with-test
	@MINIFLOW_TEST_FULL=1 $(BIN)/python -m pytest

lint: .venv/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/with-peers
	@env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(SUITES)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/with-nothing: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

.venv/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@

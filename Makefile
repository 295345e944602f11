PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test benchmark

demo: .venv/base.installed
	$(BIN)/straightflow demo

test: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup

# make benchmark DATA=path/to/images
benchmark: .venv/benchmarks.installed
	$(BIN)/python benchmarks/time_to_quality.py "$(DATA)"

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/base.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/%.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@

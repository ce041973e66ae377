PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test docs benchmarks gpu

demo: .venv/demo.installed
	$(BIN)/python examples/quickstart.py

test: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

docs: .venv/dev.installed
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

benchmarks: .venv/dev.installed
	$(INSTALL) --requirement benchmarks/requirements.txt
	$(BIN)/python -m benchmarks $(ARGS)

# In your own environment, which must hold a CUDA build of torch and the dev extra.
gpu:
	$(PYTHON) -m pytest -k cuda
	$(PYTHON) -m benchmarks --device cuda --markdown gpu.md $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/demo.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable ".[plot]" scikit-learn
	touch $@

.venv/dev.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable ".[dev]"
	touch $@

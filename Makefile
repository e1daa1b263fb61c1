PYTHON ?= python3
VENV ?= .venv
# Installed first and on its own. Set TORCH_INDEX to PyTorch's index of CPU builds to save several GB.
TORCH ?= torch==2.13.0
TORCH_INDEX ?=
LIGHTNING ?=
EXTRAS ?= test,neighbours,dev
MARKERS ?= not slow
PYTEST_ARGS ?=
SEED ?= 0
SAVE_EVERY ?= 60
OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.14

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet

.PHONY: demo test test-all test-versions test-oldest test-middle test-newest lint bench goodput launch-table dist launchers

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

test: $(VENV)/.tools launchers
	tests/cluster/install-others $(VENV)
	$(BIN)/python -m pytest -m "$(MARKERS)" $(PYTEST_ARGS)

test-all: $(VENV)/.tools launchers
	tests/cluster/install-others $(VENV)
	tests/cluster/install-openmpi5 $(VENV)/openmpi5
	$(BIN)/python -m pytest $(PYTEST_ARGS)

test-versions: test-oldest test-middle test-newest

OTHER_VERSION = $(MAKE) test EXTRAS=test VENV=.venv-$(@:test-%=%) MARKERS="core or not (cluster or slow)"

test-oldest:
	$(OTHER_VERSION) PYTHON=$(OLDEST_PYTHON) TORCH=torch==2.5.0 \
		LIGHTNING="pytorch-lightning==2.2.0 lightning==2.2.0 'setuptools<81'"

test-middle:
	$(OTHER_VERSION) LIGHTNING="pytorch-lightning==2.4.0 lightning==2.4.0"

test-newest:
	$(OTHER_VERSION) PYTHON=$(NEWEST_PYTHON) TORCH=torch

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict lightning_envs
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.tools launchers
	$(BIN)/python -m tests.benchmarks $(ROWS)

goodput: $(VENV)/.tools launchers
	$(BIN)/python -m tests.benchmarks.goodput $(SEED) $(SAVE_EVERY)

launch-table: $(VENV)/.tools launchers
	$(BIN)/python -m tests.benchmarks.launch_table

dist: $(VENV)/.tools
	rm -rf dist
	$(BIN)/python -m build
	$(BIN)/twine check --strict dist/*

launchers:
	tests/cluster/install-launchers

$(VENV)/.installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(PIP) $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX)) $(TORCH)
	$(PIP) --editable . numpy $(LIGHTNING)
	touch $@

$(VENV)/.tools: $(VENV)/.installed
	$(PIP) --editable ".[$(EXTRAS)]" $(LIGHTNING)
	touch $@

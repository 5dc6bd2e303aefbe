# Every target sets up what it needs. To try another torch: make test VENV=.venv-old TORCH=2.11.0
PYTHON ?= python3
VENV ?= .venv
TORCH ?= 2.14.*
BIN := $(VENV)/bin

SCHEMA := tests/deploy/grafana_schema

.PHONY: demo test stress test-gpu lint lint-sources lint-shim benchmark dashboard tools
.PHONY: compile_commands.json

demo: $(VENV)/installed
	$(BIN)/memwatch demo

test: tools $(VENV)/installed $(SCHEMA)/node_modules
	$(BIN)/pytest -n auto --maxprocesses 8 $(PYTEST_ARGS)

stress: $(VENV)/installed
	$(BIN)/pytest -n auto --maxprocesses 8 -m 'stress and not gpu' $(PYTEST_ARGS)

test-gpu: $(VENV)/installed-gpu
	$(BIN)/pytest -n auto --maxprocesses 8 -m 'gpu and not whole_gpu' $(PYTEST_ARGS)
	$(BIN)/pytest -m 'gpu and whole_gpu'

lint: lint-sources lint-shim

lint-sources: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	$(BIN)/mypy --strict grafana/*.py
	$(BIN)/clang-format --dry-run --Werror $$(find memwatch tests benchmarks -name node_modules -prune -o \( -name '*.h' -o -name '*.cpp' \) -print)

lint-shim: $(VENV)/installed
	$(BIN)/memwatch build --strict

compile_commands.json: $(VENV)/installed
	$(BIN)/python scripts/compile_commands.py build/generated > $@

benchmark: $(VENV)/installed-gpu
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/no_caching.py
	$(BIN)/python benchmarks/graph_cycles.py
	$(BIN)/python benchmarks/timeline.py
	$(BIN)/python benchmarks/markers.py
	$(BIN)/python benchmarks/scrape.py

dashboard: $(VENV)/installed
	$(BIN)/python grafana/generate.py

tools:
	.ci/install-tools

$(SCHEMA)/node_modules: $(SCHEMA)/package.json | tools
	cd $(SCHEMA) && npm install --no-package-lock --no-audit --no-fund
	touch $@

$(VENV)/installed: pyproject.toml memwatch.pth
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install 'torch==$(TORCH)' --editable '.[test,lint]'
	touch $@

$(VENV)/installed-gpu: $(VENV)/installed
	$(BIN)/pip install 'torch==$(TORCH)' --editable '.[gpu-test]'
	touch $@

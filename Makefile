# Each target makes the environment that it needs, with the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := -m pip install --quiet --disable-pip-version-check
BENCH ?= validator monitor planner sampler routing dashboard deadletters
# The tests mostly wait for brokers, so more processes than cores still pay.
JOBS ?= 3

.PHONY: demo test lint check bench soak constraints

demo: .venv/installed
	$(BIN)/geowatch demo $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest --quiet --numprocesses $(JOBS) --dist loadfile --durations 10 $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check: lint test

bench: .venv/installed-dev $(if $(filter validator,$(BENCH)),.venv-bench/installed)
	@set -e; for name in $(BENCH); do echo "== $$name"; $(BIN)/python -m tests.bench.$$name $(ARGS); done

soak: .venv/installed-dev
	$(BIN)/python -m tests.bench.soak $(ARGS)

constraints: .venv/installed-dev
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version 3.11 --no-header --no-annotate \
		--extra gis --extra places --extra redis --extra dev --output-file constraints.txt pyproject.toml

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "geowatch needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python $(INSTALL) --constraint constraints.txt --editable '.[redis]'
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python $(INSTALL) --constraint constraints.txt --editable '.[gis,places,redis,dev]'
	@touch $@ .venv/installed

.venv-bench/installed: tests/bench/rivals/requirements.txt | $(BIN)/python
	$(BIN)/python -m venv .venv-bench
	.venv-bench/bin/python $(INSTALL) --requirement $<
	@touch $@

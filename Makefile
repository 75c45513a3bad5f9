# Each target makes the environment that it needs, with the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
PIP := -m pip install --disable-pip-version-check
BENCH ?= validator codecs rules handover recovery auto_salt planner verdicts monitor sampler history routing dashboard deadletters
# The tests mostly wait for brokers, so more processes than cores still pay.
JOBS ?= 3

.PHONY: demo test test-fast lint check reference bench soak constraints

demo: .venv/installed
	$(BIN)/geowatch demo $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest --quiet --numprocesses $(JOBS) --dist loadfile --durations 10 $(ARGS)

test-fast: .venv/installed-dev
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal -m 'not slow' $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check: lint test

reference: .venv/installed-dev
	$(BIN)/python -m tests.manual.reference

bench: .venv/installed-dev
	@set -e; for name in $(BENCH); do echo "== $$name"; $(BIN)/python -m tests.bench.$$name $(ARGS); done

soak: .venv/installed-dev
	$(BIN)/python -m tests.bench.soak $(ARGS)

constraints: .venv/installed-dev
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version 3.11 --no-header --no-annotate \
		--all-extras --output-file constraints.txt pyproject.toml

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "geowatch needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo 'Installing geowatch into .venv. This happens once, and takes about a minute.'
	$(BIN)/python $(PIP) --constraint constraints.txt --editable '.[redis]'
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python $(PIP) --quiet --constraint constraints.txt --editable '.[avro,gis,msk,places,protobuf,redis,dev]'
	@touch $@ .venv/installed

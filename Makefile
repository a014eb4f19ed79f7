PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
# spark-submit and Airflow find Python and each other through PATH.
export PATH := $(BIN):$(PATH)

.PHONY: install demo test test-platform lint bench

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit("Evenhand needs Python 3.11 or later: make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	@command -v "$${JAVA_HOME:+$$JAVA_HOME/bin/}java" >/dev/null || { echo "There is no Java: install Java 17 and point JAVA_HOME at it." >&2; exit 1; }
	$(PYTHON) -m venv .venv
	"$(BIN)/pip" install --quiet --constraint constraints.txt uv
	"$(BIN)/uv" pip install --quiet --compile-bytecode --python "$(BIN)/python" --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	"$(BIN)/evenhand" demo

test: install
	"$(BIN)/pytest" -m "not platform"

test-platform: install
	"$(BIN)/pytest" -m platform

lint: install
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

BENCHMARKS ?= als rerank startup ingest places compare accuracy shelves scale
bench: install
	for name in $(BENCHMARKS); do echo "== $$name"; "$(BIN)/python" -m benchmarks.$$name || exit; done

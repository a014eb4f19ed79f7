PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
# spark-submit and Airflow find Python and each other through PATH.
export PATH := $(BIN):$(PATH)
# Much of a test's time is spent waiting for a JVM or a server, so two files run side by side.
PYTEST := "$(BIN)/pytest" --dist loadfile

.PHONY: install demo test test-platform lint docs bench

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if (3, 11) <= sys.version_info < (3, 15) else "Evenhand needs Python 3.11 to 3.14: make PYTHON=python3.11")'
	@command -v "$${JAVA_HOME:+$$JAVA_HOME/bin/}java" >/dev/null || { echo "There is no Java: install Java 17 and point JAVA_HOME at it." >&2; exit 1; }
	$(PYTHON) -m venv .venv
	"$(BIN)/pip" install --quiet --constraint constraints.txt uv
	"$(BIN)/uv" pip install --quiet --compile-bytecode --python "$(BIN)/python" --constraint constraints.txt --editable '.[dev]'
	touch $@

# Spark 3.5 alone, which tests put in front of the installed one to run on both.
.venv/spark3: .venv/installed
	"$(BIN)/uv" pip install --quiet --compile-bytecode --python "$(BIN)/python" --target $@ --no-deps pyspark==3.5.10
	touch $@

demo: install
	"$(BIN)/evenhand" demo

test: .venv/spark3
	$(PYTEST) --numprocesses 2 -m "not platform"

# These tests often wait for a server, so a third process keeps two cores busy. The files stay
# in the order that tests/conftest.py gives them.
test-platform: .venv/spark3
	$(PYTEST) --numprocesses 3 --no-loadscope-reorder -m platform

lint: install
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

docs: install
	"$(BIN)/python" docs/generate_reference.py

BENCHMARKS ?= als startup plain_spark scale many_users rerank ingest delivery places compare accuracy leaderboards attributes steadiness interests shelves guarantees budget travellers
bench: install
	for name in $(BENCHMARKS); do echo "== $$name"; "$(BIN)/python" -m benchmarks.$$name || exit; done

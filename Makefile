PYTHON ?= python3
BIN := .venv/bin
OLDEST := torch==2.11.0 triton==3.6.0 transformers==5.17.0
PYTEST := -m pytest -n 2 --dist worksteal

.PHONY: demo test lint test-oldest sweep zoo guards check-install

demo: .venv/.installed
	$(BIN)/python examples/demo.py

test: .venv/.installed
	$(BIN)/python $(PYTEST)

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-oldest: .venv-oldest/.installed
	.venv-oldest/bin/python $(PYTEST) -m "oldest and not sweep"

sweep: .venv/.installed
	$(BIN)/python $(PYTEST) -m sweep

# Breaks each guard of the patterns and passes in turn, and lists those that no test notices.
guards: .venv/.installed
	$(BIN)/python -m tests.guards

# Resumes from build/zoo, and writes docs/models.md.
zoo: .venv/.installed
	$(BIN)/python -m benchmarks.zoo

# Runs the demo away from the checkout, installed from a wheel and then from the last commit's git URL.
check-install: .venv/.installed
	set -e; away=$$(mktemp -d); trap 'rm -rf "$$away"' EXIT; \
	$(BIN)/python -m build --outdir "$$away/dist" . > /dev/null; \
	cp examples/demo.py "$$away"; $(PYTHON) -m venv "$$away/env"; cd "$$away"; \
	env/bin/pip install --quiet dist/*.whl; env/bin/python demo.py; env/bin/fxfuse --version; \
	env/bin/pip uninstall --quiet --yes fxfuse; \
	env/bin/pip install --quiet "git+file://$(CURDIR)"; env/bin/python demo.py

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

.venv-oldest/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet $(OLDEST) --editable ".[test]"
	touch $@

PYTHON ?= python3
BIN := .venv/bin
OLDEST := torch==2.11.0 triton==3.6.0 transformers==5.17.0
PYTEST := -m pytest -n 2

# The tests with the `gpu` marker, in the environment $(1), with the markers $(2) and the paths $(3). Without a GPU
# they simulate one.
gpu_tests = $(1)/bin/python $$($(1)/bin/python -c 'import torch; torch.cuda.is_available() or print("-m tests.simgpu")') \
	$(PYTEST) $(3) -m "gpu and $(2)"
# These spend their time in the compilers, so every run has them on the oldest versions only.
COMPILING := $(addprefix tests/gpu/test_,demo.py experts.py launches.py sharded.py start.py training.py)

# Every guard's near miss, every skeleton, and the core patterns with their gradients.
QUICK := tests/near_misses tests/codegen/test_skeletons.py tests/passes/test_effects.py tests/runtime/test_ops.py \
	$(addprefix tests/patterns/test_,formulas.py norm.py projections.py) tests/training/test_derivative.py \
	$(addprefix tests/test_,docs.py random_gradients.py readme.py)

.PHONY: demo quick test test-gpu lint test-oldest sweep sweep-gpu zoo guards check-install

demo: .venv/.installed
	$(BIN)/python examples/demo.py

quick: lint
	$(BIN)/python $(PYTEST) $(QUICK)

test: .venv/.installed
	$(BIN)/python $(PYTEST)

test-gpu: .venv/.installed .venv-oldest/.installed
	$(call gpu_tests,.venv-oldest,not sweep,tests/gpu)
	$(call gpu_tests,.venv,not sweep,tests/gpu $(addprefix --ignore=,$(COMPILING)))

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-oldest: .venv-oldest/.installed
	.venv-oldest/bin/python $(PYTEST) -m "oldest and not sweep and not gpu"

sweep: .venv/.installed
	$(BIN)/python $(PYTEST) -m "sweep and not gpu"

sweep-gpu: .venv/.installed
	$(call gpu_tests,.venv,not sweep,$(COMPILING))
	$(call gpu_tests,.venv,sweep,tests/gpu)

# Breaks each guard of the patterns and passes in turn, and lists those that no test notices.
guards: .venv/.installed
	$(BIN)/python -m tests.guards

# Resumes from build/zoo, and writes docs/internals/models.md.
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

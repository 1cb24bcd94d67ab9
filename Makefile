PYTHON ?= python3
VENV ?= .venv
DEMO_CACHE ?= $(abspath $(VENV))/demo-cache
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick durations docs lint corpus platforms bench

demo: export OPKILN_CACHE_DIR = $(DEMO_CACHE)
demo: $(VENV)/.demo
	@$(BIN)/python -m opkiln cache clear >/dev/null
	@echo "A portable operator:" && $(BIN)/python examples/portable/train.py
	@echo "A CUDA kernel, with no GPU:" && OPKILN_EMULATE=1 $(BIN)/python examples/softmax/main.py
	@for run in cold warm; do echo "A torch extension, $$run:" && $(BIN)/python examples/quickstart/main.py || exit; done

PYTEST := $(BIN)/pytest -n auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder
# A test's own timeout needs Python to run. This one ends a frozen worker too, and prints each thread's stack.
PYTEST += -o faulthandler_timeout=960 -o faulthandler_exit_on_timeout=true --max-worker-restart 0

test: lint
	$(PYTEST)

quick: lint
	$(PYTEST) --quick

durations: $(VENV)/.dev
	$(PYTEST) --record-durations

docs: $(VENV)/.dev
	$(BIN)/python -m tests.manual.generate

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

corpus: $(VENV)/.dev
	$(BIN)/pytest -m corpus --durations 0

platforms: $(VENV)/.dev
	$(BIN)/pytest -m platforms -n 2 --dist loadfile --durations 0

bench: $(VENV)/.dev
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/python -m benchmarks.torch_load
	$(BIN)/python -m benchmarks.cuda_load
	$(BIN)/python -m benchmarks.portable
	$(BIN)/python -m benchmarks.remote
	$(BIN)/python -m benchmarks.chart
	$(BIN)/python -m benchmarks.paddle_load
	$(BIN)/python -m benchmarks.setup_py
	$(BIN)/python -m benchmarks.cache_scale
	$(BIN)/python -m benchmarks.audit
	$(BIN)/python -m benchmarks.cuda_packages
	$(BIN)/python -m benchmarks.cpu_levels

$(VENV)/.demo: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile torch==2.13.0 jax==0.10.2 --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.demo
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@

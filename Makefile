PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/installed
# Two single-threaded workers finish sooner than one that uses both cores.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# Tools that pip installs, such as ninja, must be found by the processes that need them.
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: install gsplat train lint test test-slow test-all

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[smplx,dev]"
	touch $@

# Without a GPU, name a compute capability: make gsplat TORCH_CUDA_ARCH_LIST=9.0
gsplat: $(INSTALLED)
	$(BIN)/python -m splatwear.rendering.gsplat_build

train: $(INSTALLED)
	$(BIN)/python train.py fit --config seamfix.yaml --profile quick $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy splatwear benchmarks examples train.py evaluate.py
	$(BIN)/lint-imports

test: lint
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(INSTALLED)
	$(PYTEST) -m slow $(ARGS)

test-all: test test-slow

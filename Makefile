PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
MODEL ?=
ARGS ?=

BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip install --quiet
CORE := CMakeLists.txt pyproject.toml $(shell find csrc -type f)
# Two test workers share the cores, so idle OpenMP threads must sleep rather than spin.
PYTEST := OMP_WAIT_POLICY=passive PATH="$(BIN):$$PATH" $(BIN)/python -m pytest -n 2 --dist loadfile
HOSTED := tests/integrations/vllm tests/integrations/trl

.PHONY: setup parity test-fast test test-all test-vllm sweep lint bench sanitize neon-check package-check gpu-check check-flash-signatures

parity: $(VENV)/.core
	@$(BIN)/attnpin parity $(MODEL) $(ARGS)

setup: $(VENV)/.dev

test-fast: $(VENV)/.dev
	$(PYTEST) -m 'not slow and not exhaustive' $(ARGS)

test: lint
	$(PYTEST) -m 'not exhaustive' $(ARGS)

test-all: lint
	$(PYTEST) $(ARGS)
	$(BIN)/python scripts/sweep --jobs 2
	$(BIN)/python scripts/versions.py
	$(MAKE) test-vllm

test-vllm: $(VENV)/.dev
	$(PYTEST) $(HOSTED) $(ARGS)
	$(PIP) --no-deps --upgrade --target build/vllm 'vllm==0.36.*' 'meteorjson>=3.13,<4'
	PYTHONPATH=$(abspath build/vllm) $(PYTEST) $(HOSTED) $(ARGS)

sweep: $(VENV)/.dev
	$(BIN)/python scripts/sweep --jobs 2 $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.dev
	@$(BIN)/attnpin bench $(if $(MODEL),--model $(MODEL)) $(ARGS)

sanitize: $(VENV)/.dev
	$(BIN)/python scripts/sanitize.py $(ARGS)

package-check: $(VENV)/.dev
	$(BIN)/python scripts/package_check.py

neon-check:
	$(PYTHON) scripts/neon_check.py

# With the machine's own Python and packages, since a GPU machine may have no network.
gpu-check:
	$(PYTHON) scripts/gpu_check $(ARGS)

check-flash-signatures: $(VENV)/.dev
	$(BIN)/python scripts/check_flash_signatures.py $(ARGS)

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(PIP) '$(TORCH)' 'scikit-build-core>=0.10' 'nanobind>=2.4' 'cmake>=3.18' ninja
	touch $@

$(VENV)/.core: $(VENV)/.torch $(CORE)
	PATH="$(BIN):$$PATH" $(PIP) --no-build-isolation --config-settings=build-dir=build/editable -e '.[hf]'
	touch $@

$(VENV)/.dev: requirements-dev.txt requirements-nodeps.txt requirements-vllm.txt | $(VENV)/.core
	$(PIP) -r requirements-dev.txt
	$(PIP) --no-deps -r requirements-nodeps.txt -r requirements-vllm.txt
	touch $@

# Each host with a stack of its own builds it, and runs its long tests there.
include $(wildcard hosts/*.mk)

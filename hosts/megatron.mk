# megatron-core 0.21 needs Python 3.12, which comes from conda-forge with a CPU build of torch.
# CONDA= may name mamba or conda.
CONDA ?= micromamba
MEGATRON_ENV := $(abspath build/megatron-env)
MEGATRON_RUN := OMP_WAIT_POLICY=passive PATH="$(MEGATRON_ENV)/bin:$$PATH" $(MEGATRON_ENV)/bin/python -m
MEGATRON_TESTS := tests/integrations/megatron $(wildcard tests/integrations/test_megatron*.py)

.PHONY: test-megatron test-megatron-0.16 test-megatron-0.21

test-megatron: test-megatron-0.16 test-megatron-0.21 test-torchtitan

test-megatron-0.16: $(VENV)/.dev
	$(PYTEST) $(MEGATRON_TESTS) $(ARGS)

test-megatron-0.21: $(MEGATRON_ENV)/.core
	$(MEGATRON_RUN) pytest $(MEGATRON_TESTS) $(ARGS)

$(MEGATRON_ENV)/.torch:
	$(CONDA) create --yes --quiet --prefix $(MEGATRON_ENV) --override-channels --channel conda-forge \
		python=3.12 pip 'pytorch=2.13.*=cpu*'
	touch $@

$(MEGATRON_ENV)/.packages: requirements-dev.txt requirements-vllm.txt hosts/megatron.txt | $(MEGATRON_ENV)/.torch
	$(MEGATRON_RUN) pip install --quiet -r requirements-dev.txt -r hosts/megatron.txt
	$(MEGATRON_RUN) pip install --quiet --no-deps -r requirements-vllm.txt
	touch $@

$(MEGATRON_ENV)/.core: $(CORE) | $(MEGATRON_ENV)/.packages
	$(MEGATRON_RUN) pip install --quiet --no-build-isolation \
		--config-settings=build-dir=build/megatron-core -e .
	touch $@

# verl pins its own torch, transformers and vLLM, which take about 10 GB.
VERL_VENV ?= build/verl

.PHONY: test-verl

test-verl: $(VERL_VENV)/.installed
	OMP_WAIT_POLICY=passive $(VERL_VENV)/bin/python -m pytest tests/integrations/verl $(ARGS)

# As a user installs it, so again whenever the source changes.
$(VERL_VENV)/.installed: $(CORE) $(shell find src -name '*.py')
	$(PYTHON) -m venv $(VERL_VENV)
	$(VERL_VENV)/bin/python -m pip install --quiet 'verl[vllm]==0.9.1' '.[verl]'
	touch $@

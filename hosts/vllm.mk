.PHONY: test-vllm-0.24

# On the stack that verl pins. `support.versions` skips what its transformers lacks.
test-vllm-0.24: $(VERL_VENV)/.installed
	OMP_WAIT_POLICY=passive PYTHONPATH=tests $(VERL_VENV)/bin/python -m pytest -p support.versions \
		tests/integrations/vllm $(ARGS)

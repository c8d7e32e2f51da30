# torchtitan pins neither torch nor transformers, so its long tests run in the usual environment.
.PHONY: test-torchtitan
test-torchtitan: $(VENV)/.dev
	$(PYTEST) tests/integrations/torchtitan $(ARGS)

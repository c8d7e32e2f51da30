# SGLang pins its own transformers, so it gets an environment of its own.
SGLANG := build/sglang

.PHONY: test-sglang
test-sglang: $(SGLANG)/.sglang
	OMP_WAIT_POLICY=passive $(SGLANG)/bin/python -m pytest tests/integrations/sglang \
		tests/integrations/test_engines.py $(ARGS)

$(SGLANG)/.sglang: hosts/sglang.txt hosts/sglang_standins.py $(CORE)
	$(MAKE) VENV=$(SGLANG) $(SGLANG)/.core
	$(SGLANG)/bin/python -m pip install --quiet -r hosts/sglang.txt
	$(SGLANG)/bin/python -m pip install --quiet --no-deps sglang==1.0.1 compressed-tensors==0.18.0 \
		xgrammar==0.2.9
	site=$$(echo $(SGLANG)/lib/python3*/site-packages); cp hosts/sglang_standins.py $$site; \
		echo 'import sglang_standins' > $$site/sglang_standins.pth
	touch $@

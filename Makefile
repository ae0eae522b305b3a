PYTHON ?= python3
DEMO := .venv-demo
DEV := .venv
# The reference data: public captures, data sets and other tools' output. Only `test` works without it.
SENSORD_SHARED ?= ../shared
export SENSORD_SHARED

# Kernel tests that are quick enough as plain Python, and the packages whose coverage they report
UNCOMPILED_TESTS := tests/capture/test_encapsulations.py tests/capture/test_duplicates.py tests/flows/test_tcp.py
UNCOMPILED_SOURCES := sensord/capture/*,sensord/flows/*

.PHONY: demo test test-uncompiled lint benchmark model

demo: $(DEMO)/installed
	@$(DEMO)/bin/sensord watch ipc://$(DEMO)/alerts --until-done > $(DEMO)/watched.txt & watcher=$$!; \
	$(DEMO)/bin/sensord analyze pcaps/demo.pcap pcaps/infection.pcap --out demo-out --zmq ipc://$(DEMO)/alerts || { kill $$watcher; exit 1; }; \
	wait $$watcher
	@printf '\nWhat a ZeroMQ subscriber received (escalations left out):\n'; grep -v escalated $(DEMO)/watched.txt
	@printf '\nThe most suspicious channels:\n'; $(DEMO)/bin/sensord hunt demo-out --limit 3
	@printf '\nOpen demo-out/report.html in a browser.\n'

test: $(DEV)/installed
	$(DEV)/bin/python -m compileall -q sensord  # the tests start hundreds of processes
	$(DEV)/bin/python -m tests.compile_kernels
	$(DEV)/bin/pytest -q --numprocesses=auto --maxprocesses=4 --dist=loadfile
	$(MAKE) test-uncompiled

test-uncompiled: $(DEV)/installed
	NUMBA_DISABLE_JIT=1 $(DEV)/bin/coverage run --data-file=build/coverage --include='$(UNCOMPILED_SOURCES)' -m pytest -q $(UNCOMPILED_TESTS)
	$(DEV)/bin/coverage report --data-file=build/coverage

lint: $(DEV)/installed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports

benchmark: $(DEV)/installed
	$(DEV)/bin/python -m benchmarks.peers $(SENSORD_SHARED)/captures/benign

model: $(DEV)/installed
	rm -rf build/generated build/features
	$(DEV)/bin/python -m pcaps training build/generated --share 0.5
	$(DEV)/bin/python -m benchmarks.flow_training build/generated --cache build/features --held-out build/held-out
	$(DEV)/bin/python -m scripts.train_channel_model build/channels build/held-out
	$(DEV)/bin/python -m scripts.train_channel_memory build/channels
	$(DEV)/bin/python -m scripts.train_web_model build/held-out

$(DEMO)/installed: pyproject.toml
	$(PYTHON) -m venv $(DEMO)
	$(DEMO)/bin/pip install --quiet --editable .
	$(DEMO)/bin/sensord analyze pcaps/demo.pcap pcaps/infection.pcap --out demo-out > /dev/null  # compiles, before a subscriber waits
	touch $@

$(DEV)/installed: pyproject.toml
	$(PYTHON) -m venv $(DEV)
	$(DEV)/bin/pip install --quiet --editable '.[dev]'
	touch $@

PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
# Many tests start two ranks each, so more workers need more than two cores.
WORKERS ?= 2

.PHONY: install demo test test-long lint pin bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15) and "Evenkeel needs Python 3.11 to 3.14: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --compile --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q launcher jobs monitor
	$(BIN)/python -m evenkeel.jobs.training.precompile
	touch $@

demo: install
	$(BIN)/evenkeel demo

# A file stays on one worker, with its daemons. In their own order, the slow files do not all come last.
test: install
	$(BIN)/pytest -m "not long" -n $(WORKERS) --dist loadfile --no-loadscope-reorder $(PYTEST_FLAGS)

# These freeze and kill ranks, and a busy machine would look like a hang. The others run side by side.
LONG_ALONE := tests/launcher/supervision tests/launcher/cluster tests/launcher/test_script.py \
	tests/monitor/checkpoints/test_on_real_ranks.py tests/monitor/page/test_on_call.py \
	tests/compatibility/test_summary_and_webhook.py

test-long: install
	$(BIN)/pytest -m long -n $(WORKERS) --dist loadfile $(addprefix --ignore=,$(LONG_ALONE)) $(PYTEST_FLAGS)
	$(BIN)/pytest -m long $(LONG_ALONE) $(PYTEST_FLAGS)

# mypy and import-linter follow folders, not the package mapping in pyproject.toml.
build/links:
	mkdir -p $@/evenkeel
	for part in launcher jobs monitor; do ln -s ../../../$$part $@/evenkeel/$$part; done

lint: install build/links
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p evenkeel
	PYTHONPATH=build/links $(BIN)/lint-imports

# Adds new public names to those that no later version may change.
pin: install
	PYTHONPATH=tests $(BIN)/python -m support.compatibility
	EVENKEEL_PIN=1 $(BIN)/pytest tests/compatibility

bench: install
	$(BIN)/python -m benchmarks

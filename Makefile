PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
RUNNABLE := .venv/runnable
OLDEST := build/oldest
PIP_INSTALL := -m pip install --constraint constraints.txt
# The tests run one process a core, so each keeps to one thread.
ONE_THREAD := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1

.PHONY: install demo test test-oldest lint tutorials docs bench

install: $(INSTALLED)

# probekit and its dependencies, without the development tools.
$(RUNNABLE): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python $(PIP_INSTALL) --editable .
	touch $@

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python $(PIP_INSTALL) --editable ".[dev]"
	touch $@ $(RUNNABLE)

demo: $(RUNNABLE)
	$(BIN)/probekit run mess3 --out runs/mess3

test: $(INSTALLED)
	$(ONE_THREAD) $(BIN)/pytest --numprocesses auto --maxprocesses 4

# Each dependency at its lower bound, but torch, which constraints.txt pins. It needs Python 3.11,
# and later releases of pyarrow need NumPy 2.
$(OLDEST)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv --clear $(OLDEST)
	sed -n '/^dependencies/,/^]/s/^ *"\([^>]*\)>=\([0-9.]*\).*/\1==\2.*/p' pyproject.toml \
	  | grep -v '^torch=' > $(OLDEST)/bounds.txt
	$(OLDEST)/bin/python $(PIP_INSTALL) --no-compile \
	  --requirement $(OLDEST)/bounds.txt "pyarrow<22" pytest hypothesis
	touch $@

# Installs a wheel there as a user would, checks that no other package moved, and tests the wheel.
test-oldest: $(OLDEST)/installed
	rm -rf $(OLDEST)/wheel
	$(OLDEST)/bin/pip wheel --quiet --no-deps --wheel-dir $(OLDEST)/wheel .
	$(OLDEST)/bin/pip uninstall --quiet --yes belief-probekit
	$(OLDEST)/bin/pip freeze > $(OLDEST)/before.txt
	$(OLDEST)/bin/pip install --quiet $(OLDEST)/wheel/*.whl
	$(OLDEST)/bin/pip freeze --exclude belief-probekit | diff $(OLDEST)/before.txt -
	PYTHONPATH= PYTHONDONTWRITEBYTECODE= $(ONE_THREAD) $(OLDEST)/bin/pytest \
	  --override-ini pythonpath= tests/test_main_calls.py tests/models/test_lens.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

tutorials: $(INSTALLED)
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pytest --nbmake --nbmake-timeout=600 --durations=0 tutorials

docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks

PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

# The oldest versions that the kernels and detectors support. Triton 3.6's interpreter fails on numpy 2.4.
OLDEST = .venv-torch2.11
OLDEST_PINS = "torch==2.11.*" "torchvision==0.26.*" "numpy<2.4"

# The oldest that the PyTorch forms support.
MINIMAL = .venv-torch2.5
PYTHON_310 ?= python3.10

PYTEST = -m pytest -n $(or $(JOBS),2) --dist worksteal

.PHONY: demo test pytest lint docs audit audit-oldest test-oldest test-minimal test-package

demo: $(VENV)/.detect
	$(BIN)/fusedet demo

# mypy uses one core, so it runs beside the tests.
test: $(VENV)/.dev
	$(MAKE) -j2 lint pytest

pytest: $(VENV)/.dev
	$(BIN)/python $(PYTEST)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

audit: $(VENV)/.dev
	$(BIN)/python -m kernels_bench audit $(AUDIT)

docs: $(VENV)/.dev
	$(BIN)/python -m kernels_bench audit --bounds --write

audit-oldest: $(OLDEST)/.dev
	$(OLDEST)/bin/python -m kernels_bench audit $(AUDIT)

test-oldest: $(OLDEST)/.dev
	$(OLDEST)/bin/python $(PYTEST)

test-minimal: $(MINIMAL)/.minimal
	$(MINIMAL)/bin/python $(PYTEST) tests/ops tests/nn $(addprefix tests/dropin/test_,autograd.py hosts.py precision.py)

test-package: $(VENV)/.dev
	PYTHON=$(abspath $(BIN)/python) bash .ci/package

$(BIN)/python $(OLDEST)/bin/python:
	$(PYTHON) -m venv $(@:/bin/python=)

$(VENV)/.detect $(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[$(@F:.%=%)]"
	touch $@

$(OLDEST)/.dev: pyproject.toml | $(OLDEST)/bin/python
	$(OLDEST)/bin/python -m pip install $(OLDEST_PINS) -e ".[dev]"
	touch $@

$(MINIMAL)/.minimal: pyproject.toml
	$(PYTHON_310) -m venv $(MINIMAL)
	$(MINIMAL)/bin/python -m pip install "torch==2.5.*" -e . pytest pytest-xdist pytest-benchmark hypothesis
	touch $@

# Each target makes the virtual environment that it needs.
PYTHON ?= python3
CUDA ?= cudnn13
GENERATED = shaped.tensor.methods shaped.tensor.functions shaped.nn.functions
# Test processes run side by side, so each keeps to one thread in the libraries that we compare with.
PYTEST = OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(<D)/bin/python -m pytest -n auto --dist loadfile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-peers test-gpu check generate
.PRECIOUS: .venv-%/installed

demo: .venv-demo/installed
	$(<D)/bin/python examples/digits.py

test: .venv-test/installed
	$(PYTEST) --ignore tests/peers

test-peers: .venv-peers/installed
	$(PYTEST) tests/peers

test-gpu: .venv-gpu/installed
	$(<D)/bin/python -m tools.on_gpu

check: .venv-peers/installed
	$(<D)/bin/ruff check
	$(<D)/bin/ruff format --check
	$(<D)/bin/mypy
	$(<D)/bin/python -m mypy.stubtest --mypy-config-file pyproject.toml $(GENERATED)
	$(<D)/bin/lint-imports
	$(<D)/bin/python -m tools.signatures --check
	$(<D)/bin/python -m tools.coefficients --check
	$(<D)/bin/python -m tools.reference --check

generate: .venv-test/installed
	$(<D)/bin/python -m tools.signatures
	$(<D)/bin/python -m tools.coefficients
	$(<D)/bin/python -m tools.reference

# The tests import little of what they install, and compiling all of it would take minutes.
.venv-test/installed .venv-peers/installed: FLAGS = --no-compile
.venv-gpu/installed: EXTRAS = test,examples,$(CUDA)
.venv-gpu/installed: PEERS = torch

.venv-%/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet $(FLAGS) --editable ".[$(or $(EXTRAS),$*)]" $(PEERS)
	touch $@

PYTHON ?= python3
BIN := .venv/bin
# uv then trusts the system's certificates, as pip does.
export UV_NATIVE_TLS ?= 1
INSTALL := $(BIN)/python -m uv pip install --quiet --python $(BIN)/python --compile-bytecode
SKIP_GPU_WHEELS := $(shell nvidia-smi -L >/dev/null 2>&1 || echo --excludes gpu-only.txt)

.PHONY: setup demo test lint
setup: .venv/ready

.venv/ready: pyproject.toml gpu-only.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(INSTALL) $(SKIP_GPU_WHEELS) --editable '.[dev]'
	$(INSTALL) --no-deps dflash==0.1.0  # z-lab's reference drafter, for tests; its pins are not needed
	touch $@

demo: setup
	$(BIN)/sglang-ddtree demo

test: setup
	$(BIN)/pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

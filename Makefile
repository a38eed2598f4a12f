PYTHON ?= python3
BIN := .venv/bin
# uv then trusts the system's certificates, as pip does.
export UV_NATIVE_TLS ?= 1
INSTALL = $(@D)/bin/python -m uv pip install --quiet --python $(@D)/bin/python --compile-bytecode
SKIP_GPU_WHEELS := $(shell nvidia-smi -L >/dev/null 2>&1 || echo --excludes gpu-only.txt)

.PHONY: setup demo lint test test-kernels test-rest test-previous
setup: .venv/ready

.venv/ready: SGLANG = 1.0.1
.venv-previous/ready: SGLANG = 0.5.23
.venv/ready .venv-previous/ready: pyproject.toml gpu-only.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet uv
	$(INSTALL) $(SKIP_GPU_WHEELS) --editable '.[dev]' sglang==$(SGLANG)
	$(INSTALL) --no-deps dflash==0.1.0  # z-lab's reference drafter, for tests; its pins are not needed
	touch $@

demo: setup
	$(BIN)/sglang-ddtree demo

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The kernels' tests start no server, so they run beside the others.
test: setup
	$(MAKE) --jobs 2 --keep-going --output-sync test-rest test-kernels

test-kernels: setup
	OMP_NUM_THREADS=1 nice $(BIN)/pytest tests/kernels

test-rest: setup
	$(BIN)/pytest --ignore tests/kernels

test-previous: .venv-previous/ready
	.venv-previous/bin/pytest tests/server/test_tiny_targets.py tests/server/test_smollm2.py \
		-k "(hybrid and not dense) or demo"

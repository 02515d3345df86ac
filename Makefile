PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# PyTorch, TensorFlow and JAX are large, and stay out of the main environment.
PEERS ?= .venv-peers
LOWEST ?= .venv-lowest
# Where NVIDIA's driver is installed, every environment gets the cuda extra.
comma := ,
CUDA ?= $(if $(shell command -v nvidia-smi),$(comma)cuda)

.PHONY: demo test test-sanitized test-lowest test-peers surface bench lint lint-page

demo: $(VENV)/.examples
	$(BIN)/python examples/atrous_mnist.py

# Many tests start a process, which would compile the source again if bytecode is not written.
test: lint examples/plain_loop/node_modules
	$(BIN)/python -m compileall -q gradir passes runtime tools
	$(BIN)/pytest --numprocesses auto --quiet

# The generated kernels under GCC's AddressSanitizer, each array in an allocation of its own.
test-sanitized: $(VENV)/.dev
	CC="cc -fsanitize=address" ASAN_OPTIONS=detect_leaks=0 GRADIR_EXACT_ARRAYS=1 \
	LD_PRELOAD="$$(cc -print-file-name=libasan.so) $$(cc -print-file-name=libstdc++.so)" \
	$(BIN)/pytest --numprocesses auto --quiet tests/runtime/test_generated_*.py

# The oldest releases that pyproject.toml allows, with the CPU-only onnxruntime.
test-lowest:
	$(MAKE) VENV=$(LOWEST) $(LOWEST)/bin/python
	$(LOWEST)/bin/python tests/lowest.py > $(LOWEST)/requirements.txt
	$(LOWEST)/bin/python -m pip install --quiet --requirement $(LOWEST)/requirements.txt
	$(LOWEST)/bin/python -m pip install --quiet --no-deps --editable .
	$(LOWEST)/bin/pytest --numprocesses auto --quiet

# Pins what was added to the public surface, and rewrites docs/api.md.
surface: $(VENV)/.dev
	$(BIN)/python -m tests.support.pinning

test-peers:
	$(MAKE) VENV=$(PEERS) $(PEERS)/.peers
	$(PEERS)/bin/pytest --quiet tests/peers

# Flags go in ARGS, as in: make bench ARGS="--workloads resnet-18 --peers jax"
bench:
	$(MAKE) VENV=$(PEERS) $(PEERS)/.bench
	$(PEERS)/bin/python -m benchmarks.steps $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The viewer's script and style. This needs Node.js, so `make test` leaves it out.
lint-page:
	npx --yes @biomejs/biome@2.6.11 ci .

# Without Node, the one test that needs this is skipped.
examples/plain_loop/node_modules: examples/plain_loop/package.json
	-if command -v npm >/dev/null; then npm install --silent --prefix $(@D) && touch $@; fi

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra, so that a target installs only what it needs.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*$(CUDA)]"
	touch $@

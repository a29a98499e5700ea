# Every target sets up what it needs in $(VENV).

PYTHON ?= python3
VENV ?= .venv
PROMPT ?= Why is the sky blue?
# Further requirements, to test other releases of our dependencies.
PINS ?=
EXTRAS ?= test,lint

# The environments then share compiled objects, though each has its own generated headers.
export CCACHE_BASEDIR := $(CURDIR)

BIN := $(VENV)/bin
BUILD := build/$(notdir $(VENV))
NATIVE := $(shell find include src tests/cpp -name '*.h' -o -name '*.cpp' -o -name '*.cu*')

.PHONY: install demo test test-gpu test-vllm lint format

demo: $(VENV)/.installed
	$(BIN)/tilewright generate "$(PROMPT)"

install: $(VENV)/.installed

test: $(VENV)/.installed
	$(BIN)/ctest --test-dir $(BUILD) --output-on-failure
	$(BIN)/pytest $(ARGS)

# It fails, where `make test` would skip, if the CUDA kernels cannot run.
test-gpu: $(VENV)/.installed
	$(BIN)/python -c "from tilewright import runtime; raise SystemExit(runtime.cuda_obstacle())"
	$(BIN)/pytest -m gpu $(ARGS)
	PATH="$(abspath $(BIN)):$$PATH" tools/sanitize.sh

# vLLM pins PyTorch and much else, so it gets an environment of its own.
test-vllm:
	$(MAKE) .venv-vllm/.installed VENV=.venv-vllm EXTRAS=test,vllm
	.venv-vllm/bin/pytest tests/serving $(ARGS)

lint: $(VENV)/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	PATH="$(abspath $(BIN)):$$PATH" tools/tidy.sh

format: $(VENV)/.installed
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml CMakeLists.txt $(wildcard cmake/*) $(NATIVE) | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[$(EXTRAS)]" $(PINS) \
	    -C build-dir=$(BUILD) -C cmake.define.TILEWRIGHT_TESTING=ON
	touch $@

PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolVLM-256M-Instruct
# An image becomes 5 tiles in place of 17, so that two cores answer within seconds.
FLAGS ?= --quantization int8 --max-image-tokens 320
BIN := .venv/bin
CORE := pyproject.toml CMakeLists.txt $(wildcard csrc/*/*)

.PHONY: serve test test-slow test-oldest lint gpu-check

serve: .venv/installed
	$(BIN)/whimbrel serve $(MODEL) $(FLAGS)

test: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadgroup -m 'not slow'

test-slow: .venv/installed-dev
	$(BIN)/pytest -q -m slow

# Every dependency at its lower bound. Needs uv.
test-oldest:
	uv venv --clear --python $(PYTHON) build/oldest
	uv pip compile -q --python build/oldest --resolution lowest-direct --extra ray pyproject.toml -o build/oldest/pins.txt
	uv pip install --python build/oldest -c build/oldest/pins.txt '.[test,ray]'
	build/oldest/bin/pytest -q --ignore tests/cuda

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: $(CORE) | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

.venv/installed-dev: $(CORE) | $(BIN)/pip
	$(BIN)/pip install -e '.[test,lint,ray]'
	touch .venv/installed $@

# Runs from the source tree in an environment that has a CUDA build of torch: no network, no C++ core.
GPU_BENCH := PYTHONPATH=src $(PYTHON) -m whimbrel.cli bench --device cuda --load-format dummy --engine all --model
gpu-check:
	WHIMBREL_REQUIRE_GPU=1 PYTHONPATH=src $(PYTHON) -m pytest -q tests/cuda --confcutdir tests/cuda
	$(GPU_BENCH) benchmarks/shapes/qwen3-0.6b
	$(GPU_BENCH) benchmarks/shapes/qwen3-30b-a3b

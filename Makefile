PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolVLM-256M-Instruct
# A GGUF is quantized already. An image becomes 5 tiles in place of 17, so that two cores answer within seconds.
IS_GGUF := $(findstring gguf,$(MODEL))$(findstring GGUF,$(MODEL))$(findstring :,$(MODEL))
FLAGS ?= $(if $(IS_GGUF),,--quantization int8) --max-image-tokens 320
BIN := .venv/bin
CORE := pyproject.toml CMakeLists.txt src/whimbrel/ops/cpu/instruction_sets.json $(shell find csrc -type f)
# Python compiles what it imports, which is a small part of what is installed.
INSTALL := $(BIN)/pip install --no-compile
unexport PYTHONDONTWRITEBYTECODE
# The environment of a build for these instruction sets.
BUILD = PATH="$(CURDIR)/$(BIN):$$PATH" WHIMBREL_INSTRUCTION_SETS=$1
# Prints the list under these keys of pyproject.toml.
LISTED = $(PYTHON) -c 'import functools, tomllib; \
	print(*functools.reduce(dict.get, "$1".split(), tomllib.load(open("pyproject.toml", "rb"))), sep="\n")'

.PHONY: serve fetch-model test test-slow test-bare test-oldest lint gpu-check

# The dependencies and the model come in while the core compiles.
serve:
	@$(MAKE) --no-print-directory -q .venv/installed || $(MAKE) --no-print-directory -j2 .venv/installed fetch-model
	$(BIN)/whimbrel serve $(MODEL) $(FLAGS)

# Flags may change what is needed. If the download fails, the server says why.
fetch-model: .venv/dependencies
ifeq ($(origin FLAGS),file)
	@PYTHONPATH=src $(BIN)/python -c 'import sys, whimbrel.server.lifecycle, whimbrel.prompts.builder; \
		from whimbrel.checkpoints.checkpoint import open_checkpoint; open_checkpoint(sys.argv[1])' $(MODEL) 2>/dev/null || true
endif

test: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadgroup -m 'not slow'

test-slow: .venv/installed-dev
	$(BIN)/pytest -q -m slow

# The wheel alone, built by clang and with no extra, serves text and an image.
test-bare: .venv/build-tools
	rm -rf build/bare build/wheel
	$(call BUILD,native) CXX=clang++ $(BIN)/pip wheel -q --no-build-isolation --no-deps -C build-dir=build/clang -w build/wheel .
	$(PYTHON) -m venv --without-pip build/bare
	$(BIN)/pip --python build/bare install -q --no-compile build/wheel/*.whl
	build/bare/bin/python tests/install/serve_bare.py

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

# A recent pip resolves in half the time of the one that comes with Python, which also takes seconds to set up.
$(BIN)/pip:
	$(PYTHON) -m venv --without-pip .venv
	$(PYTHON) -m pip --python .venv install -q --no-compile pip || $(PYTHON) -m venv --upgrade-deps .venv

# With the build's tools in .venv, a later build compiles only what has changed.
.venv/build-tools: pyproject.toml | $(BIN)/pip
	$(call LISTED,build-system requires) > $@.txt
	$(INSTALL) -q -r $@.txt ninja $(if $(shell command -v cmake),,cmake)
	touch $@

# The compiler's jobs make way for the dependencies and the model, which come one after the other.
.venv/core: $(CORE) .venv/build-tools
	@echo "Compiling the core for this CPU, which takes about a minute."
	$(call BUILD,native) nice $(INSTALL) -q --no-build-isolation --no-deps -e .
	touch $@

.venv/dependencies: .venv/build-tools
	$(call LISTED,project dependencies) > $@.txt
	$(INSTALL) -q -r $@.txt
	touch $@

.venv/installed: .venv/core .venv/dependencies
	touch $@

# Apart from the core, since a package that comes as source needs build isolation.
.venv/extras: .venv/dependencies
	for extra in test lint ray; do $(call LISTED,project optional-dependencies '$$extra'); done > $@.txt
	$(INSTALL) -q -r $<.txt -r $@.txt
	touch $@

# The tests compare every instruction set that this CPU runs.
.venv/installed-dev: $(CORE) .venv/extras
	$(call BUILD,runnable) $(INSTALL) -q --no-build-isolation --no-deps -e .
	touch .venv/core .venv/installed $@

# These run from the source tree, with a CUDA build of torch and pytest-xdist: no network, no C++ core.
# The most telling part is first. Each takes minutes, can run alone, and writes its results to GPU_RESULTS.
GPU_RESULTS ?= build/gpu-check
GPU_PYTHON = WHIMBREL_REQUIRE_GPU=1 PYTHONPATH="src$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON)
GPU_TEST = $(GPU_PYTHON) -m pytest -q -n auto --maxprocesses 12 -m "" --confcutdir tests/cuda -o junit_logging=system-out
GPU_PARTS := gpu-check-models gpu-check-kernels gpu-check-qwen3-0.6b gpu-check-qwen3-30b-a3b gpu-check-families
.PHONY: $(GPU_PARTS)

gpu-check:
	for part in $(GPU_PARTS); do $(MAKE) $$part || exit; done

gpu-check-models:
	$(GPU_TEST) --junitxml $(GPU_RESULTS)/models.xml tests/cuda/test_real_models.py tests/cuda/test_models.py

gpu-check-kernels:
	$(GPU_TEST) --junitxml $(GPU_RESULTS)/kernels.xml tests/cuda --ignore-glob '*models.py' --ignore-glob '*families.py'

gpu-check-families:
	$(GPU_PYTHON) -c "import av"  # without it the tests would be skipped
	$(GPU_TEST) --junitxml $(GPU_RESULTS)/families.xml tests/cuda/test_families.py

gpu-check-qwen3-0.6b gpu-check-qwen3-30b-a3b: gpu-check-%:
	mkdir -p $(GPU_RESULTS)
	$(GPU_PYTHON) -m whimbrel.cli bench --device cuda --load-format dummy --json --model benchmarks/shapes/$* \
		> $(GPU_RESULTS)/$*.json

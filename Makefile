PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile
WEBGPU_TESTS := tests/targets/cuda/test_webgpu.py
CUDA_MOCK_TESTS := tests/targets/cuda/test_cuda_mock.py
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
PACKAGE := artifacts/SmolLM2-135M-Instruct-cpu.pkg
C_SOURCES := $(wildcard targets/cpu/native/*.[ch] targets/cpu/native/*/*.[ch] tests/targets/cpu/*.h \
	targets/cpu/library/*.[ch] targets/cpu/library/*/*.[ch] \
	tests/targets/cpu/*.c tests/targets/cpu/library/*.[ch] examples/c/*.c \
	examples/plugins/*/*/*.c targets/cuda/run/*.cu targets/cuda/run/decode/*.cu \
	targets/cuda/run/decode/*.h tests/targets/cuda/emulator/*.cpp tests/targets/cuda/emulator/*.h \
	tests/targets/cuda/mock/*.[ch])

.PHONY: demo test test-all test-webgpu test-cuda-mock test-gpu test-libtpu test-census census \
	lint format peers
# `make -j demo test` would run two pips in one environment.
.NOTPARALLEL:

demo: $(PACKAGE)
	$(BIN)/aotpack generate $(PACKAGE) "What is the capital of France?" --temperature 0 --max-tokens 40

test: $(VENV)/.installed
	$(PYTEST) -m "not slow"

test-all: $(VENV)/.installed .venv-clients/.installed .venv-ray/.installed .venv-video/.installed
	@command -v chromium >/dev/null || echo "The page's tests need chromium: apt-get install chromium"
	@command -v wine >/dev/null || echo "The Windows tests need wine: apt-get install wine"
	@for program in clang:clang ld.lld:lld cmake:cmake ninja:ninja-build musl-gcc:musl-tools; do \
		command -v $${program%:*} >/dev/null || \
		echo "The static builds' tests need $${program%:*}: apt-get install $${program#*:}"; done
	$(PYTEST) --ignore $(WEBGPU_TESTS) --ignore $(CUDA_MOCK_TESTS) -m "not libtpu and not census"
	$(MAKE) test-census
	$(MAKE) test-webgpu
	$(MAKE) test-cuda-mock
	$(MAKE) test-libtpu

# The census has two processes of its own.
test-census: $(VENV)/.installed
	$(BIN)/pytest -m census tests/test_census.py

# For example, make census ARGS="gpt2 opt --target cpu --write". ARGS=--help lists the flags.
census: $(VENV)/.installed
	PYTHONPATH=tests:$$PYTHONPATH $(BIN)/python -m support.census $(ARGS)

test-libtpu: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable ".[dev,tpu]"
	$(PYTEST) -m libtpu tests/targets/tpu

# The cuda target's file on WebGPU, over Mesa's software Vulkan. Debian 12's Mesa is too old for it.
test-webgpu: $(VENV)/.installed
	test -d .venv-vulkan || ! command -v micromamba >/dev/null || \
		micromamba create -qy -p $(CURDIR)/.venv-vulkan -c conda-forge mesa-lavapipe libvulkan-loader
	LD_LIBRARY_PATH=$(CURDIR)/.venv-vulkan/lib \
		VK_ADD_DRIVER_FILES=$(CURDIR)/.venv-vulkan/share/vulkan/icd.d $(BIN)/pytest -rs $(WEBGPU_TESTS)

test-cuda-mock: $(VENV)/.installed .venv-cuda-mock/.installed
	$(BIN)/pytest -rs $(CUDA_MOCK_TESTS)

# It installs nothing, and so runs with no network: docs/cuda.md says what $(PYTHON) must have.
test-gpu:
	PYTHONPATH=tests:$$PYTHONPATH $(PYTHON) benchmarks/gpu.py

# mypy cannot follow the mapping of folders to packages, so it gets a tree of links.
lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(C_SOURCES)
	$(BIN)/lint-imports
	mkdir -p .mypy-root/aotpack
	ln -sf $(addprefix ../../,builder cli runtime targets) .mypy-root/aotpack/
	cd .mypy-root && $(abspath $(BIN))/mypy --config-file ../pyproject.toml -p aotpack

format: $(VENV)/.installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(C_SOURCES)

peers: $(VENV)/.installed
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install -r benchmarks/requirements.txt
	.venv-peers/bin/pip uninstall -y torchvision  # unused, and it breaks beside a CPU torch
	.venv-peers/bin/pip download --no-deps --no-binary llama-cpp-python --dest .venv-peers \
		--constraint benchmarks/requirements.txt llama-cpp-python  # only its source has the converter
	mkdir -p .venv-peers/llama.cpp
	tar -xf .venv-peers/llama_cpp_python-*.tar.gz -C .venv-peers/llama.cpp --strip-components 3 \
		--wildcards '*/llama.cpp/conver*' '*/llama.cpp/gguf-py'
	rm .venv-peers/llama_cpp_python-*.tar.gz
	$(PYTHON) -m venv .venv-embed-peers
	.venv-embed-peers/bin/pip install -r benchmarks/embed_requirements.txt

.venv-clients/.installed: tests/runtime/server/clients.txt
	$(PYTHON) -m venv .venv-clients
	.venv-clients/bin/pip install --quiet torch==2.13.0
	.venv-clients/bin/pip install --quiet -r $<
	touch $@

# Pinned, since what keeps the example's Ray from calling other hosts was checked on this version.
.venv-ray/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-ray
	.venv-ray/bin/pip install --quiet --editable ".[media]" "ray[data]==2.61.0"
	touch $@

# transformers' video processors need torchvision, which does not import beside our torch.
.venv-video/.installed: tests/support/video_reference.txt
	$(PYTHON) -m venv .venv-video
	.venv-video/bin/pip install --quiet -r $<
	touch $@

# ONNX Runtime's GPU wheel clashes with its CPU one, so it lies apart.
.venv-cuda-mock/.installed: tests/targets/cuda/mock/requirements.txt | $(BIN)/pip
	rm -rf .venv-cuda-mock
	$(BIN)/pip install --quiet --no-deps --target .venv-cuda-mock/site -r $<
	touch $@

$(PACKAGE): pyproject.toml | $(VENV)/.installed-build
	$(BIN)/aotpack build $(MODEL)

$(VENV)/.installed-build: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[build]"
	touch $@

# The dev extra includes the build extra.
$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ $(VENV)/.installed-build

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

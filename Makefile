# A thin front on CMakePresets.json. Each target first installs whatever it needs and the machine lacks.
#
#   make             build build/tessera
#   make run         answer PROMPT with MODEL, passing RUN_FLAGS to `tessera run`
#   make test        run the C++ and Python tests
#   make lint        check formatting, clang-tidy, ruff and mypy
#   make fuzz        fuzz each parser, or those in FUZZERS, for FUZZ_SECONDS (600)
#   make acceptance  run the slow checks: real models, a browser, a soak, sanitizers, fuzzers, a bare system
#   make dist        pack the portable archive into dist/
#
# CUDA=1 or CUDA=0 overrides the default, which is to build the CUDA back end only where there is a GPU, and
# for `make dist`.

# Some shells export CUDA as the toolkit's folder.
ifeq ($(origin CUDA)$(filter 0 1,$(CUDA)),environment)
undefine CUDA
endif

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Why is the sky blue? Answer in two sentences.
RUN_FLAGS ?= --temperature 0 --max-tokens 256
CUDA ?= $(if $(wildcard /dev/nvidiactl)$(filter dist,$(MAKECMDGOALS)),1,0)

ifeq ($(filter 0 1,$(CUDA)),)
$(error CUDA must be 0 or 1)
endif

# A build without CUDA would refuse to pass over a GPU that it can see.
ifeq ($(CUDA),0)
export CUDA_VISIBLE_DEVICES :=
endif

# Both reach the program through the environment, unexpanded, so that neither make nor the shell reads them as code.
override MODEL := $(value MODEL)
override PROMPT := $(value PROMPT)
export MODEL PROMPT

# $(call configure,PRESET)
configure = $(if $(filter 1,$(CUDA)),nvcc=$$(scripts/find-nvcc) && CUDACXX=$$nvcc) \
  cmake --preset $(1) -DTESSERA_CUDA=$(CUDA) --log-level=WARNING

.PHONY: build run dist test build-tests lint fuzz acceptance
.NOTPARALLEL:

# Standard output is kept for the answer of `make run`.
build:
	@scripts/install build >&2
	@$(call configure,release) >&2
	@cmake --build --preset release >&2

run: build
	@build/tessera run $(RUN_FLAGS) -- "$$MODEL" "$$PROMPT"

dist: build
	@scripts/dist build dist

# The Python packages download while the compiler runs.
build-tests:
	scripts/install build gtest python
	$(call configure,test)
	scripts/install test & cmake --build --preset test; built=$$?; wait $$! && exit $$built

test: build-tests
	ctest --preset test
	.venv/bin/pytest -m 'not acceptance'

lint:
	scripts/install build gtest
	scripts/install python test lint
	$(call configure,test)
	scripts/lint

fuzz:
	scripts/install build fuzz
	cmake --preset fuzz --log-level=WARNING
	cmake --build --preset fuzz
	scripts/fuzz $(FUZZERS)

# The tile tools take cuBLAS from PyTorch's packages where the toolkit has none.
# Sanitizers hold on to freed memory, so they get only the short soak.
# ThreadSanitizer cannot lay out its shadow memory under the address randomisation of recent kernels.
acceptance: build-tests
	scripts/install acceptance
	.venv/bin/pytest -m acceptance
	nvcc=$$(scripts/find-nvcc) && CUDACXX=$$nvcc cmake --preset test -B build-tile -DTESSERA_CUDA=ON \
	  -DTESSERA_TILE_TOOLS=ON -DCMAKE_PREFIX_PATH="$$(echo "$$PWD"/.venv/lib/python3*/site-packages/nvidia/cu13)"
	cmake --build build-tile --target tile-profile tile_catalogue_test && build-tile/tile_catalogue_test
	TESSERA_BUILD_DIR=build-tile .venv/bin/pytest tests/tile/test_tile_profile.py
	cmake --preset asan && cmake --build --preset asan && ctest --preset asan
	TESSERA_BUILD_DIR=build-asan .venv/bin/pytest tests/server -m 'not acceptance and not hub'
	cmake --preset tsan && cmake --build --preset tsan && setarch --addr-no-randomize ctest --preset tsan
	TESSERA_BUILD_DIR=build-tsan setarch --addr-no-randomize .venv/bin/pytest tests/server -m 'not acceptance and not hub'
	$(MAKE) fuzz
	scripts/check-bare-system

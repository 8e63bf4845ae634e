# Every target does its own set-up. It needs Python 3.11 or later, make and a C++20 compiler.
#
#   make demo       build, time a few models beside eager and Static Runtime, and print a plan
#   make test       run the C++ and the Python tests
#   make quick      run a few tests of every part, in two minutes
#   make releases   run accelerate and Generator on several releases of transformers
#   make build      build the Python package and install it in .venv, editable
#   make bench      time every workload beside every peer; ARGS="--help" lists the options
#   make precision  time each precision beside the peers' quantised models, with its error
#   make generation  time generate and serve beside llama.cpp, which pip first compiles
#   make padding    time encode and predict on texts of mixed lengths, beside CTranslate2
#   make drop-in    time generate, encode and pipelines, accelerated and not
#   make startup    measure the first answer of compile, load and accelerate, in time and memory
#   make serving    time calls from C++, and the example server under wrk
#   make soak       run the soak tests in full, and print their figures
#   make installs   install the wheel, the sdist and the repository into fresh environments, and run a model in each
#   make wheels     build one manylinux wheel for PYTHON and every supported torch, and test it beside each
#   make arm        cross-compile for aarch64, and run the C++ tests, files of x86 and a wheel under QEMU
#   make ray        score a data set on Ray actors, in a network namespace with loopback alone
#   make sanitize   run the C++ tests under ASan and UBSan, and the concurrency tests under TSan
#   make no-torchscript  build the C++ library without TorchScript, and run MiniLM on it
#   make lint       run clang-format, clang-tidy, ruff and mypy
#   make format     rewrite the code as `make lint` wants it

# The Python that creates .venv, and pip's arguments for the torch that goes in it: a requirement with any
# --index-url, or a wheel. Both count only when an environment is created.
PYTHON ?= python3
TORCH ?= $(NEWEST_TORCH)

# Prints a list from pyproject.toml, one item a line, given a Python and the list's keys.
listed = $(1) -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))$(2), sep='\n')"
extra = $(call listed,"$(BIN)/python",['project']['optional-dependencies']['$(1)'])

TORCHES ?= $(shell $(call listed,$(PYTHON),['tool']['stillrun']['torch-releases']))
NEWEST_TORCH = torch==$(lastword $(TORCHES))

CLANG_FORMAT ?= clang-format-14
CLANG_TIDY ?= clang-tidy-22

BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

PIP := "$(BIN)/python" -m pip install --disable-pip-version-check
RUN := "$(BIN)/python" -m
CMAKE := "$(BIN)/cmake"
CONFIGURE := $(CMAKE) -S . -G Ninja -C cmake/host.cmake -DPython_EXECUTABLE="$(BIN)/python" -DSTILLRUN_TESTS=ON
CTEST := "$(BIN)/ctest" --output-on-failure --no-tests=error --test-dir
CXX_FILES = $(shell git ls-files --cached --others --exclude-standard '*.cpp' '*.h')

.PHONY: demo test quick releases build extension cxx-tests bench precision generation padding drop-in startup serving soak installs ray sanitize no-torchscript arm wheels lint format
.NOTPARALLEL:

demo: build .venv/.extra-bench
	$(RUN) benchmarks small --runners builtin --seconds 1 --explain deep_wide_b1 --json build/demo.json

# The processes share the cores, so their idle threads must not spin.
test: cxx-tests .venv/.extra-test
	$(CTEST) build/cmake --parallel 2
	OMP_WAIT_POLICY=passive $(RUN) pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile $(ARGS)

QUICK := $(addprefix tests/,test_layers.py test_eager.py accelerate/test_changes.py accelerate/test_releases.py \
  cli/test_commands.py export/test_guards.py generate ops/test_attention_paths.py ops/test_convolution_paths.py \
  precision/test_stored.py runtime/test_fusion.py semantics/test_state.py serve/test_prompts.py \
  serve/test_encoders.py::test_a_stored_file_still_serves torch_ext/test_save.py)

quick: cxx-tests .venv/.extra-test
	$(CTEST) build/cmake --parallel 2
	OMP_WAIT_POLICY=passive $(RUN) pytest --quiet --numprocesses=2 --dist=loadfile $(QUICK)

# The first is too old, and must run in eager.
TRANSFORMERS ?= 4.49.0 4.57.6 5.0.0 5.9.0 5.18.0 5.27.1

releases: build .venv/.extra-test
	bash .ci/releases "$(BIN)/python" $(TRANSFORMERS)

build: extension .venv/.editable

extension: .venv/.tools
	"$(BIN)/python" setup.py --quiet build_ext --inplace

cxx-tests: build
	$(CONFIGURE) -B build/cmake
	$(CMAKE) --build build/cmake

bench: build .venv/.extra-bench .venv/.extra-peers .venv/.extra-pretrained
	$(RUN) benchmarks $(ARGS)

precision: build .venv/.extra-bench .venv/.extra-peers .venv/.extra-pretrained
	$(RUN) benchmarks.precision $(ARGS)

generation: build .venv/.extra-bench .venv/.extra-generation .venv/.extra-peers .venv/.extra-pretrained .venv/.extra-serve
	$(RUN) benchmarks.generation $(ARGS)

padding: build .venv/.extra-bench .venv/.extra-peers .venv/.extra-pretrained
	$(RUN) benchmarks.padding $(ARGS)

drop-in: build .venv/.extra-bench .venv/.extra-pretrained
	$(RUN) benchmarks.drop_in $(ARGS)

startup: build .venv/.extra-bench .venv/.extra-peers .venv/.extra-pretrained
	$(RUN) benchmarks.startup $(ARGS)

serving: build .venv/.extra-bench
	$(RUN) benchmarks.serving $(ARGS)

soak: cxx-tests .venv/.extra-test
	STILLRUN_SOAK=full build/cmake/runtime_tests --gtest_filter='Concurrency.Soak*'
	STILLRUN_SOAK=full $(RUN) pytest --quiet --capture=no tests/soak

installs: .venv/.extra-installs
	bash .ci/installs "$(BIN)/python" $(TORCH)

# What pytest runs beside each torch.
WHEEL_TESTS ?= $(QUICK)

wheels: .venv/.extra-wheels
	REQUIREMENTS="$$($(foreach name,cli serve test,$(call extra,$(name));))" \
	  TESTS="$(WHEEL_TESTS)" bash .ci/wheels "$(BIN)/python" $(PYTHON) $(TORCHES)

# Ray probes the network when it starts. Only root may make a network namespace without one for users around it.
ray: build .venv/.extra-ray
	RAY_USAGE_STATS_ENABLED=0 PYTHONPATH=tests unshare --net $(if $(filter 0,$(shell id -u)),,--map-root-user) \
	  sh -c 'PATH="$$PATH:/usr/sbin" ip link set lo up && exec "$$@"' sh $(RUN) soak.ray_scores

# TSan cannot see the barriers of GNU's OpenMP, so each call takes one thread there.
sanitize: .venv/.tools
	$(CONFIGURE) -B build/asan -DSTILLRUN_PYTHON=OFF -DSTILLRUN_SANITIZE=address,undefined
	$(CMAKE) --build build/asan
	$(CTEST) build/asan
	$(CONFIGURE) -B build/tsan -DSTILLRUN_PYTHON=OFF -DSTILLRUN_SANITIZE=thread
	$(CMAKE) --build build/tsan --target runtime_tests
	OMP_NUM_THREADS=1 GTEST_FILTER='Concurrency.*' $(CTEST) build/tsan --tests-regex runtime_tests

# The first has NEON alone, and the second sdot and bfdot too. QEMU is slow at the features left off.
ARM_CPUS ?= a64fx,sve=off max,sve=off,pauth=off
MINOR = $(shell "$(BIN)/python" -c "import sys; print(sys.version_info.minor)")
ARM_SITE = $(CURDIR)/build/arm/python/lib/python3.$(MINOR)/site-packages

arm: build build/arm/python/.torch .venv/.extra-test .venv/.extra-installs
	$(CONFIGURE) -B build/arm --toolchain cmake/aarch64.cmake -DSTILLRUN_PYTHON=OFF -DSTILLRUN_TORCH_DIR="$(ARM_SITE)/torch"
	$(CMAKE) --build build/arm
	cd build/arm && mkdir -p $(ARM_CPUS)
	printf '%s\n' $(ARM_CPUS) | xargs -P 0 -I {} env QEMU_CPU={} TEST_TMPDIR="$(CURDIR)/build/arm/{}" $(CTEST) build/arm
	PYTHONPATH=tests $(RUN) embedding.arm $(ARM_CPUS)
	bash .ci/arm_wheel "$(BIN)/python" "$(ARM_SITE)" $(lastword $(ARM_CPUS))

build/arm/python/.torch: .venv/.torch
	micromamba create -qy -p "$(CURDIR)/$(@D)" --platform linux-aarch64 -c conda-forge python=3.$(MINOR)
	$(PIP) --quiet --upgrade --no-compile --only-binary :all: --target "$(ARM_SITE)" --platform manylinux2014_aarch64 \
	  $(foreach minor,28 27 26 25 18 17,--platform manylinux_2_$(minor)_aarch64) $(NEWEST_TORCH) numpy
	@touch $@

no-torchscript: build .venv/.extra-test
	$(CONFIGURE) -B build/no-torchscript -DSTILLRUN_TORCHSCRIPT=OFF -DSTILLRUN_PYTHON=OFF -DSTILLRUN_TESTS=OFF
	$(CMAKE) --build build/no-torchscript
	$(RUN) tests.embedding.no_torchscript

# clang cannot read GCC's precompiled headers, so clang-tidy gets a build folder without them.
lint: .venv/.extra-lint
	@$(CLANG_FORMAT) --dry-run --Werror $(CXX_FILES)
	$(RUN) ruff format --check
	$(RUN) ruff check
	$(RUN) mypy
	$(CONFIGURE) -B build/tidy -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON
	@"$(BIN)/python" .ci/tidy.py $(CLANG_TIDY) build/tidy $(filter %.cpp,$(CXX_FILES))

format: .venv/.extra-lint
	@$(CLANG_FORMAT) -i $(CXX_FILES)
	$(RUN) ruff check --fix-only
	$(RUN) ruff format

.venv/.torch:
	$(PYTHON) -m venv .venv
	$(PIP) $(TORCH)
	@touch $@

.venv/.tools: pyproject.toml .venv/.torch
	@echo "Installing the build tools"
	@$(call listed,"$(BIN)/python",['build-system']['requires']) | $(PIP) --quiet -r /dev/stdin
	@touch $@

.venv/.extra-generation: export CMAKE_ARGS = -DCMAKE_CXX_FLAGS=-include$(CURDIR)/benchmarks/generation/tile_config.h
.venv/.extra-%: .venv/.tools
	@echo "Installing the $* extra"
	@$(call extra,$*) | $(PIP) --quiet -r /dev/stdin
	@touch $@

.venv/.editable: .venv/.tools setup.py
	$(PIP) --quiet --no-build-isolation --no-deps --editable .
	@touch $@

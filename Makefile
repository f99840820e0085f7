PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PIP_FLAGS ?= --quiet
PIP := $(BIN)/pip $(PIP_FLAGS)
PYTEST := $(BIN)/pytest -q -n 2 --dist worksteal
SOURCES := $(shell find backends cli models runner weights -type f ! -name '*.pyc' ! -name '*.so')
# Building inside the environment keeps the compiled kernels from one install to the next.
INSTALL := $(PIP) install --no-build-isolation -C build-dir=$(VENV)/build

# mlx-cpu and mlx-cuda-13 own the same library, so one must replace the other. After `make cuda`
# this follows every install of dependencies, since those bring mlx-cpu back.
KEEP_CUDA = test ! -e $(VENV)/.cuda || { \
	$(PIP) uninstall --yes mlx-cpu mlx-cuda-13 && \
	$(PIP) install "mlx-cuda-13==$$($(BIN)/pip show mlx | sed -n 's/^Version: //p')"; }

# An install without the kernels works but is slow, so it is tried again by the next `make`.
MARK_INSTALLED = if $(BIN)/python -I -c 'import mlx.core, runner.backends._native' 2>/dev/null; \
	then touch $(VENV)/.installed; \
	else rm -rf $(VENV)/build; echo "The kernels were not built; make PIP_FLAGS=-v shows why."; fi

export PATH := $(BIN):$(PATH)

.PHONY: sample install cuda test test-all lint regression kernel-checks bench clean

# Set everything up, and transcribe the bundled recording.
sample: install
	$(BIN)/runner whisper --input samples/hello.wav

install: $(VENV)/.installed

cuda: install
	@$(BIN)/python -c 'import ctypes; ctypes.CDLL("libcuda.so.1")' 2>/dev/null || \
		{ echo "There is no NVIDIA driver here, and MLX's CUDA engine cannot load without one."; exit 1; }
	@touch $(VENV)/.cuda
	@$(KEEP_CUDA)
	$(BIN)/runner backends

test: $(VENV)/.dev install
	$(PYTEST) -m "not slow"

test-all: $(VENV)/.dev install
	$(PYTEST)

# mypy runs from another folder, so that it sees the installed package and not `runner/` alone.
lint: $(VENV)/.dev install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd $(VENV) && $(BIN)/mypy --config-file "$(CURDIR)/pyproject.toml" -p runner

regression: install
	scripts/regression.sh

kernel-checks:
	scripts/check_kernels.sh

# whisper.cpp and llama.cpp are compiled for this processor: generic builds would flatter us.
bench: install
	$(PIP) install --no-binary llama-cpp-python,pywhispercpp -r scripts/peers/requirements.txt
	$(BIN)/python scripts/bench_peers.py $(if $(MANIFEST),--manifest $(MANIFEST))

clean:
	rm -rf $(VENV) build

$(VENV)/.dependencies: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10))' || \
		{ echo "runner needs Python 3.10 or later: try make PYTHON=python3.12"; exit 1; }
	test -e $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	sed -n '/^requires = \[/,/^]/s/^ *"\(.*\)",$$/\1/p' pyproject.toml > $(VENV)/build-requires.txt
	$(PIP) install "pip>=23.1" "setuptools>=70.1" "cmake>=3.25" ninja -r $(VENV)/build-requires.txt
	@echo "Compiling the kernels: a minute or two, the first time."
	$(INSTALL) .
	@$(KEEP_CUDA)
	@touch $@

$(VENV)/.dev: $(VENV)/.dependencies
	$(INSTALL) ".[dev]"
	@$(KEEP_CUDA)
	@touch $@

$(VENV)/.installed: $(SOURCES) | $(VENV)/.dependencies
	$(INSTALL) --no-deps .
	@$(MARK_INSTALLED)

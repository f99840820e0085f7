PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/pip --quiet
SOURCES := $(shell find backends cli models runner weights -type f ! -name '*.pyc' ! -name '*.so')
# Building inside the environment keeps the compiled kernels from one install to the next.
INSTALL := $(PIP) install --no-build-isolation -C build-dir=$(VENV)/build

# mlx-cpu and mlx-cuda-13 own the same library, so one must replace the other. After `make cuda`
# this follows every install of dependencies, since those bring mlx-cpu back.
KEEP_CUDA = test ! -e $(VENV)/.cuda || { \
	$(PIP) uninstall --yes mlx-cpu mlx-cuda-13 && \
	$(PIP) install "mlx-cuda-13==$$($(BIN)/pip show mlx | sed -n 's/^Version: //p')"; }

export PATH := $(BIN):$(PATH)

.PHONY: sample install cuda test test-all lint regression kernel-checks bench clean

# Set everything up, and transcribe the bundled recording.
sample: install
	$(BIN)/runner whisper --input samples/hello.wav

install: $(VENV)/.installed

cuda: install
	touch $(VENV)/.cuda
	$(KEEP_CUDA)
	$(BIN)/runner backends

test: $(VENV)/.dev install
	$(BIN)/pytest -q -m "not slow"

test-all: $(VENV)/.dev install
	$(BIN)/pytest -q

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
	test -e $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	sed -n '/^requires = \[/,/^]/s/^ *"\(.*\)",$$/\1/p' pyproject.toml > $(VENV)/build-requires.txt
	$(PIP) install "pip>=23.1" "setuptools>=70.1" "cmake>=3.25" ninja -r $(VENV)/build-requires.txt
	@echo "Compiling the kernels: a minute or two, the first time."
	$(INSTALL) .
	$(KEEP_CUDA)
	touch $@ $(VENV)/.installed

$(VENV)/.dev: $(VENV)/.dependencies
	$(INSTALL) ".[dev]"
	$(KEEP_CUDA)
	touch $@

$(VENV)/.installed: $(SOURCES) | $(VENV)/.dependencies
	$(INSTALL) --no-deps .
	touch $@

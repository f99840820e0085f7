# Any supported Python is found; PYTHON=... chooses one for a new environment.
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PIP_FLAGS ?= --quiet
PIP := $(BIN)/pip $(PIP_FLAGS)
LOCKED := $(PIP) install --constraint requirements.lock
PYTEST_FLAGS := -q -n 2 --dist worksteal
PYTEST := $(BIN)/pytest $(PYTEST_FLAGS)
SOURCES := $(shell find backends cli models runner weights -type f ! -name '*.pyc' ! -name '*.so')
# Building inside the environment keeps the compiled kernels from one install to the next.
INSTALL := $(LOCKED) --no-build-isolation -C build-dir=$(VENV)/build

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

.PHONY: sample install cuda test test-all test-newest test-oldest lock lint regression accuracy kernel-checks bench clean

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
	$(PYTEST) -m "not slow" $(TESTS)

test-all: $(VENV)/.dev install
	$(PYTEST)

# The tests of audio, the Hub and the commands are those that a dependency's release can break.
test-newest: $(VENV)/.dev install
	scripts/check_versions.sh newest $(VENV)/build $(PYTEST_FLAGS) \
		-m "not slow" tests/runner/audio tests/weights/test_hub.py tests/cli/test_main.py \
		tests/cli/test_rwkv.py tests/cli/test_whisper.py

test-oldest: $(VENV)/.dev install
	scripts/check_versions.sh oldest $(VENV)/build $(PYTEST_FLAGS) -m "not slow"

# Needs nothing that is built, since a stale lock may be why nothing can be.
lock: | $(VENV)/bin/pip
	$(LOCKED) uv
	scripts/lock.sh $(LOCK_FLAGS)

# mypy runs from another folder, so that it sees the installed package and not `runner/` alone.
lint: $(VENV)/.dev install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd $(VENV) && $(BIN)/mypy --config-file "$(CURDIR)/pyproject.toml" -p runner

regression: install
	scripts/regression.sh

# The hard set's mixer and its clips are among the fixtures kept beside the checkout.
HARD ?= build/hard-$(or $(SEED),0)
HARD_SETS := music noise room phone pauses repeats languages nothing
accuracy: install
	$(PIP) install jiwer whisper-normalizer
	test -e $(HARD)/manifest.jsonl || $(BIN)/python ../shared/make-hard-speech $(HARD) --seed $(or $(SEED),0)
	$(BIN)/python scripts/error_rates.py $(HARD)/manifest.jsonl --detect-language \
		--model $(or $(MODEL),base) $(addprefix --set ,$(HARD_SETS))

kernel-checks:
	scripts/check_kernels.sh

# whisper.cpp and llama.cpp are compiled for this processor: generic builds would flatter us.
bench: install
	$(PIP) install --no-binary llama-cpp-python,pywhispercpp -r scripts/peers/requirements.txt
	$(BIN)/python scripts/bench_peers.py $(if $(MANIFEST),--manifest $(MANIFEST))

clean:
	rm -rf $(VENV) build

$(VENV)/bin/pip:
	@python=$$(scripts/find_python.sh "$(PYTHON)") && echo "Setting up $(VENV) with $$python" && \
		"$$python" -m venv $(VENV)

$(VENV)/.dependencies: pyproject.toml requirements.lock | $(VENV)/bin/pip
	@scripts/find_python.sh $(VENV)/bin/python >/dev/null || { echo 'Run "make clean" first.'; exit 1; }
	$(LOCKED) pip
	$(LOCKED) --group build
	@echo "Compiling the kernels: a minute or two, the first time."
	$(INSTALL) ".[speakers]"
	@$(KEEP_CUDA)
	@touch $@

$(VENV)/.dev: $(VENV)/.dependencies
	$(INSTALL) ".[dev]"
	@$(KEEP_CUDA)
	@touch $@

$(VENV)/.installed: $(SOURCES) | $(VENV)/.dependencies
	$(INSTALL) --no-deps .
	@$(MARK_INSTALLED)

name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, python: "3.10", backends: cpu accelerate }
          - { os: ubuntu-24.04-arm, python: "3.12", backends: cpu accelerate }
          - { os: macos-15, python: "3.13", backends: cpu accelerate metal }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: whisper-tiny-and-base
      - run: make PIP_FLAGS=-v
      # The tests cover whatever is present, so a backend that went missing would pass unseen.
      - name: Require this machine's backends
        run: |
          for backend in ${{ matrix.backends }}; do
            .venv/bin/runner rwkv --model demo --prompt "It was" -n 8 --backend "$backend"
          done
      - run: make test regression

  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make lint
      - run: sudo apt-get update && sudo apt-get install -y g++-aarch64-linux-gnu qemu-user libblas-dev llvm
      - run: make kernel-checks

name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1" # a dependency's release can break an install with no commit here

permissions:
  contents: read

jobs:
  linux:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, python: "3.10", checks: test regression test-oldest }
          - { os: ubuntu-24.04, python: "3.15", checks: test regression test-newest }
          - { os: ubuntu-24.04-arm, python: "3.12", checks: test regression }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/install
        with: { python: "${{ matrix.python }}", backend: accelerate }
      - run: make ${{ matrix.checks }}

  # GitHub's Mac GPU is paravirtual, and may fail where a real one would not. So what needs no GPU
  # is tested here, and the rest in `metal`.
  macos:
    runs-on: macos-15
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/install
        with: { python: "3.13", backend: accelerate }
      - run: make test TESTS='tests/backends tests/weights -k "not metal and not gpu"'
      - run: scripts/check_install.sh .venv/bin/python pip-git

  metal:
    runs-on: macos-15
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/install
        with: { python: "3.14", backend: metal }
      - run: make test regression

  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/install
        with: { python: "3.11", backend: accelerate }
      - run: make lint
      - run: sudo apt-get update && sudo apt-get install -y g++-aarch64-linux-gnu qemu-user libblas-dev llvm
      - run: make kernel-checks

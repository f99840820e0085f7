name: Install
description: Installs runner from the lock, and requires a backend to work.

inputs:
  python:
    description: The version of Python.
    required: true
  backend:
    description: The tests cover whatever is present, so one that went missing would pass unseen.
    required: true

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: ${{ inputs.python }}
    - uses: actions/cache@v5
      with:
        path: ~/.cache/huggingface
        key: whisper-tiny-and-base
    - run: make install PIP_FLAGS=-v
      shell: bash
    - run: .venv/bin/runner rwkv --model demo --prompt "It was" -n 8 --backend ${{ inputs.backend }}
      shell: bash

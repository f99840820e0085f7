#!/bin/sh
# Writes requirements.lock from pyproject.toml, for every supported Python and platform. Needs uv.
# Versions that still fit are kept, unless --upgrade or --upgrade-package NAME is given.
set -eu
cd "$(dirname "$0")/.."
oldest=$(sed -n 's/^requires-python = ">=\([0-9.]*\).*/\1/p' pyproject.toml)
uv pip compile --quiet --universal --python-version "$oldest" --all-extras --group build \
    --custom-compile-command "make lock" --annotation-style line \
    --output-file requirements.lock pyproject.toml "$@"

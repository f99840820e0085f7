#!/bin/sh
# Tests the package with dependencies other than the lock's, in an environment of its own. Needs uv.
#
#   scripts/check_versions.sh newest BUILD [PYTEST-ARGUMENT...]   the newest Python and versions
#   scripts/check_versions.sh oldest BUILD [PYTEST-ARGUMENT...]   the oldest Python, and the floors
#
# BUILD is CMake's folder. The kernels in it serve every Python, so only the binding is recompiled.
set -eu
cd "$(dirname "$0")/.."
end=$1 build=$2
shift 2
case $end in
newest) resolution=highest ;;
oldest) resolution=lowest-direct ;;
*) echo "usage: $0 newest|oldest BUILD [PYTEST-ARGUMENT...]" >&2 && exit 2 ;;
esac
work=$PWD/build/$end
rm -rf "$work" && mkdir -p "$work"

if [ "$end" = newest ] && command -v micromamba >/dev/null; then
    supported=$(sed -n 's/^requires-python = "\(.*\)".*/\1/p' pyproject.toml)
    if micromamba create --quiet --yes --prefix "$work/python" -c conda-forge "python$supported"; then
        PATH=$work/python/bin:$PATH
    else
        echo "conda-forge gave no Python, so the installed ones will have to do."
    fi
fi
python=$(scripts/find_python.sh "--$end")
echo "== The $end dependencies, on the $end Python to be had: $("$python" --version)"
if [ "$(scripts/find_python.sh --oldest)" = "$(scripts/find_python.sh --newest)" ]; then
    echo "== It is the only supported Python here, so no other gets tested."
fi

uv venv --quiet --python "$python" "$work/env"
export VIRTUAL_ENV="$work/env" PATH="$work/env/bin:$PATH"
uv pip compile --quiet --resolution "$resolution" --extra serve --no-header --no-annotate \
    --output-file "$work/versions.txt" pyproject.toml
xargs <"$work/versions.txt"
uv pip install --quiet --constraint "$work/versions.txt" --group build -r pyproject.toml --extra dev
uv pip install --quiet --no-deps --no-build-isolation -C build-dir="$build" .
# The tests cover whichever backends are present, so a failed build would pass unseen.
runner --backend accelerate rwkv --model demo --prompt "It was" -n 8
pytest "$@"

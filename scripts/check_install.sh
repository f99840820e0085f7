#!/bin/sh
# Installs the committed tree in each way that users do, and runs both commands from elsewhere.
# usage: scripts/check_install.sh PYTHON [WAY...]    The uv ways need uv on PATH.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
python=$1
shift
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
# A user's own packages of these names must not get in the way.
mkdir models cli && echo 'raise ImportError' | tee models/__init__.py >cli/__init__.py
url="git+file://$checkout"

[ $# -gt 0 ] || set -- pip-wheel uv-wheel pip-git uv-git no-compiler
for way; do
    rm -rf env && "$python" -m venv env
    expected=accelerate
    case $way in
    *-wheel) test -d wheel || env/bin/pip wheel --quiet --no-deps --wheel-dir wheel "$url" ;;
    esac
    case $way in
    pip-wheel) env/bin/pip install --quiet wheel/*.whl ;;
    uv-wheel) uv pip install --quiet --python env wheel/*.whl ;;
    pip-git) env/bin/pip install --quiet "$url" ;;
    uv-git) uv pip install --quiet --python env "$url" ;;
    no-compiler)
        CXX=false env/bin/pip install --quiet --no-cache-dir "$url"
        expected=cpu
        ;;
    *) echo "unknown way: $way" >&2 && exit 2 ;;
    esac
    export PYTHONPATH="$work"
    env/bin/runner --backend $expected rwkv --model demo --prompt "It was" -n 20 --temperature 0
    env/bin/runner --backend $expected whisper --model tiny "$checkout/samples/hello.wav" | grep welcome
    unset PYTHONPATH
    echo "== $way: works on $expected with $(env/bin/python --version)"
done

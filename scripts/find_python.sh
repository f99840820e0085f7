#!/bin/sh
# Prints the path of a Python that can run runner, or says how to get one.
#
#   scripts/find_python.sh            python3 if it will do, and otherwise the newest
#   scripts/find_python.sh --newest   (or --oldest) of those on PATH and in pyenv
#   scripts/find_python.sh PYTHON     that one, if it will do
set -eu
range=$(sed -n 's/^requires-python = ">=3\.\([0-9]*\),<3\.\([0-9]*\)".*/\1 \2/p' \
    "$(dirname "$0")/../pyproject.toml")
oldest=${range% *} newest=$((${range#* } - 1))

# Debian ships ensurepip apart, and MLX has no wheel for a Python that runs under Rosetta.
probe="import ensurepip, platform, sys, sysconfig
if ((3, $oldest) <= sys.version_info[:2] <= (3, $newest)
        and not sysconfig.get_config_var('Py_GIL_DISABLED')
        and (sys.platform, platform.machine()) != ('darwin', 'x86_64')):
    print(sys.executable)"

try() {
    for python; do
        found=$("$python" -c "$probe" 2>/dev/null) || continue
        [ -z "$found" ] || { echo "$found" && exit; }
    done
}

try_versions() {
    for minor in $(seq "$@"); do
        try "python3.$minor" "${PYENV_ROOT:-$HOME/.pyenv}/versions/3.$minor".*/bin/python3
    done
}

problem="none was found"
case ${1:-} in
"") try python3 && try_versions "$newest" -1 "$oldest" ;;
--newest) try_versions "$newest" -1 "$oldest" && try python3 ;;
--oldest) try_versions "$oldest" "$newest" && try python3 ;;
*) try "$1" && problem="$1 is not one" ;;
esac
cat >&2 <<END
runner needs Python 3.$oldest to 3.$newest with its venv module, and $problem.
  macOS: brew install python (for Apple silicon), or the installer from python.org
  Debian or Ubuntu: sudo apt install python3-venv python3-dev
Then run make again, or name it: make PYTHON=/path/to/python
END
exit 1

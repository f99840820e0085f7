#!/bin/sh
# Builds and runs tests/backends/native/check.cpp in each of the ways named, or in all of them.
# On Debian these need cmake, g++-aarch64-linux-gnu, qemu-user and libblas-dev.
set -eu
cd "$(dirname "$0")/.."

check() {
    launcher=$1
    shift
    cmake -S tests/backends/native -B "build/kernels-$way" --log-level=WARNING "$@" >/dev/null
    cmake --build "build/kernels-$way" >/dev/null
    $launcher "build/kernels-$way/check"
}

[ $# -gt 0 ] || set -- address thread arm blas
for way; do
    echo "== $way"
    case $way in
    address) check "" -DCMAKE_CXX_FLAGS="-O1 -fsanitize=address,undefined -fno-sanitize-recover=all" ;;
    # ThreadSanitizer cannot live with some kernels' address randomisation.
    thread) check "setarch -R" -DCMAKE_CXX_FLAGS="-O1 -fsanitize=thread" ;;
    arm)
        check "qemu-aarch64 -cpu max" -DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux \
            -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
            -DCMAKE_EXE_LINKER_FLAGS=-static
        # A core with no dot-product instructions must not be given them.
        qemu-aarch64 -cpu cortex-a53 build/kernels-arm/check
        ;;
    # The code that macOS runs with Accelerate, against any BLAS.
    blas) check "" -DCMAKE_CXX_FLAGS=-O1 -DRUNNER_BLAS=blas ;;
    *) echo "unknown way: $way" >&2 && exit 2 ;;
    esac
done

#!/bin/sh
# Builds and runs tests/backends/native/check.cpp in each of the ways named, or in all of them.
# `mac` instead cross-builds the whole extension, with tools that it installs from PyPI.
# On Debian these need cmake, g++-aarch64-linux-gnu, qemu-user, libblas-dev and llvm.
set -eu
cd "$(dirname "$0")/.."

check() {
    launcher=$1
    shift
    cmake -S tests/backends/native -B "build/kernels-$way" --log-level=WARNING "$@" >/dev/null
    cmake --build "build/kernels-$way" >/dev/null
    $launcher "build/kernels-$way/check"
}

pinned() {
    sed -n "s/^ *\"$1==\([0-9.]*\)\",$/\1/p" pyproject.toml | head -1
}

# Compiles with Clang and libc++ for Apple silicon, and links against the Mac build of MLX.
cross_build_for_mac() {
    out=build/kernels-mac
    python3 -m venv $out/venv
    $out/venv/bin/pip install --quiet ziglang==0.17.1 "nanobind==$(pinned nanobind)"
    $out/venv/bin/pip install --quiet --upgrade --no-deps --only-binary :all: --target $out/wheels \
        --platform macosx_14_0_arm64 "mlx==$(pinned mlx)" "mlx-metal==$(pinned mlx)"
    python=$out/venv/bin/python
    cxx="$python -m ziglang c++ -target aarch64-macos.14.0 -std=c++20 -O1 -fvisibility=hidden"
    python_headers=$($python -c 'import sysconfig; print(sysconfig.get_path("include"))')
    nanobind_headers=$($python -m nanobind --include_dir)

    rm -f $out/*.o
    for build in portable neon neon_dot; do
        $cxx -DRUNNER_BLAS -DRUNNER_BUILD=$build -DRUNNER_$build -ffp-contract=off \
            -c backends/native/kernels/build.cpp -o $out/$build.o
    done
    for source in backends/native/kernels/*.cpp backends/native/binding/*.cpp; do
        name=$(basename "$source" .cpp)
        [ "$name" = build ] || $cxx -DNDEBUG -DNB_DOMAIN=mlx -Ibackends/native \
            -isystem $out/wheels/mlx/include -isystem "$nanobind_headers" \
            -isystem "$python_headers" -c "$source" -o "$out/$name.o"
    done
    $cxx -shared -undefined dynamic_lookup $out/*.o $out/wheels/mlx/lib/libmlx.dylib \
        -o $out/_native.so

    # A real build also links nanobind and Accelerate, and Python's symbols are found at import.
    llvm-nm -m -u $out/_native.so >$out/symbols
    grep -q "from libmlx" $out/symbols
    if grep -vE "\(from lib| __?Py| _cblas_sgemm\b| __ZN8nanobind" $out/symbols; then
        echo "FAILED mac: no library has those symbols" >&2 && exit 1
    fi
    echo "mac: linked, with $(grep -c "from libmlx" $out/symbols) symbols from MLX"
}

[ $# -gt 0 ] || set -- address thread arm blas mac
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
    mac) cross_build_for_mac ;;
    *) echo "unknown way: $way" >&2 && exit 2 ;;
    esac
done

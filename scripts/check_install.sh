#!/bin/sh
# Installs the committed tree in each way that users do, and runs both commands from elsewhere.
# usage: scripts/check_install.sh PYTHON [WAY...]
# A way is one of those below, or a wheel's path. The uv ways need uv on PATH.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
python=$("$checkout/scripts/find_python.sh" "$1")
shift
[ $# -gt 0 ] || set -- pip-wheel uv-wheel pip-git uv-git no-compiler
url="git+file://$checkout"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
env=$work/env
# A user's own packages of these names must not get in the way.
mkdir "$work/models" "$work/cli"
echo 'raise ImportError' | tee "$work/models/__init__.py" >"$work/cli/__init__.py"

# The sample as people have their recordings, written by the PyAV that came with the install.
encode='
import sys
import av

for name, codec in (("a.mp3", "mp3"), ("a.m4a", "aac"), ("a.webm", "libopus"), ("video.mp4", "aac")):
    with av.open(sys.argv[1]) as source, av.open(name, "w") as output:
        sound = output.add_stream(codec, rate=48000, layout="stereo")
        if name == "video.mp4":
            pictures = output.add_stream("mpeg4", rate=5, width=64, height=64)
            for _ in range(25):
                output.mux(pictures.encode(av.VideoFrame(64, 64, "yuv420p")))
            output.mux(pictures.encode())
        for frame in source.decode(audio=0):
            output.mux(sound.encode(frame))
        output.mux(sound.encode())
'

use() (
    cd "$work" && export PYTHONPATH="$work" PATH="$env/bin:$PATH"
    runner --backend "$1" rwkv --model demo --prompt "It was" -n 20 --temperature 0 | grep '[a-z]'
    python -c "$encode" "$checkout/samples/hello.wav"
    for recording in "$checkout/samples/hello.wav" a.mp3 a.m4a a.webm video.mp4; do
        text=$(runner --backend "$1" whisper --model tiny "$recording")
        echo "${recording##*/}: $text" | grep "welcome.*computer"
    done
)

for way; do
    "$python" -m venv --clear "$env"
    backend=accelerate
    case $way in
    *-wheel) test -d "$work/wheel" || "$env/bin/pip" wheel -q --no-deps -w "$work/wheel" "$url" ;;
    esac
    case $way in
    *.whl) "$env/bin/pip" install -q --only-binary :all: "$way" ;;
    pip-wheel) "$env/bin/pip" install -q "$work"/wheel/*.whl ;;
    uv-wheel) uv pip install -q --python "$env" "$work"/wheel/*.whl ;;
    pip-git) "$env/bin/pip" install -q "$url" ;;
    uv-git) uv pip install -q --python "$env" "$url" ;;
    no-compiler)
        CXX=false "$env/bin/pip" install -q --no-cache-dir "$url"
        backend=cpu
        ;;
    *) echo "unknown way: $way" >&2 && exit 2 ;;
    esac
    use $backend
    echo "== $way: works on $backend with $("$python" --version)"
done

#!/bin/sh
# Hold every backend on this machine to the committed baselines. To check your own models, copy
# this file and change the last lines.
#
#   scripts/regression.sh          exits with 3 on a difference
#   scripts/regression.sh --save   writes the baselines again, on the cpu backend
set -u
cd "$(dirname "$0")/.." || exit
mode=${1:-} status=0

check() {
    baseline=scripts/baselines/$1.json
    shift
    if [ "$mode" = --save ]; then
        runner compare "$@" --backends cpu --save "$baseline"
    else
        runner compare "$@" --against "$baseline"
    fi || status=$?
    echo
}

case $mode in "" | --save) ;; *) echo "usage: $0 [--save]" >&2 && exit 2 ;; esac
check rwkv-demo rwkv --model demo --prompt "The ship sailed on, and" --max-tokens 32
check whisper-tiny whisper --model tiny samples/hello.wav
exit $status

#!/bin/sh
# Hold every backend on this machine, in every precision, to the committed baselines. The report
# also goes to build/regression.txt, which is what to attach to a bug report.
#
#   scripts/regression.sh          exits with 3 on a difference
#   scripts/regression.sh --save   writes the baselines again, on the cpu backend
set -u
cd "$(dirname "$0")/.." || exit
mode=${1:-} status=0 report=build/regression.txt
case $mode in "" | --save) ;; *) echo "usage: $0 [--save]" >&2 && exit 2 ;; esac

# Warnings are part of the report: one says when a GPU kernel gave way to its plain definition.
logged() {
    "$@" >"$report.part" 2>&1 || status=$?
    echo >>"$report.part"
    tee -a "$report" <"$report.part"
    rm "$report.part"
}

# The backends named, each in those precisions. The first is exact, and the others are then judged
# module by module on its inputs.
each() {
    precisions=$1 list=
    shift
    for backend; do
        for precision in $precisions; do list=$list,$backend:$precision; done
        case $backend in metal | cuda) list=$list,$backend:auto ;; esac
    done
    echo "${list#,}"
}

check() {
    family=$1 baseline=scripts/baselines/$2.json precision=$3 backends=$4
    shift 4
    if [ "$mode" = --save ]; then
        logged runner compare "$family" "$@" --backends "cpu:$precision" --save "$baseline"
    else
        logged runner compare "$family" --against "$baseline" --backends "$backends"
    fi
}

mkdir -p build && : >"$report"
logged echo "$(git describe --always --dirty 2>/dev/null) on $(uname -mrsv)"
logged runner backends
fast=$(runner backends | awk '$1 != "cpu" && $2 != "missing:" { print $1 }')
all=$(each "float32 int8 int4" ${fast:-cpu})

prompts="--model demo --batch scripts/baselines/prompts.jsonl --max-tokens 24"
check rwkv rwkv-demo float32 "cpu,$all" $prompts
# Against the same levels, a far smaller fault in the quantised kernels shows.
check rwkv rwkv-demo-int4 int4 "$(each int4 cpu $fast)" --model demo --prompt "It was" -n 24
check whisper whisper-tiny float32 "$all" --model tiny samples/hello.wav --beam-size 2 --word-timestamps
exit $status

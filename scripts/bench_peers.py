"""Time runner beside faster-whisper, whisper.cpp and llama.cpp, and print Markdown tables.

`make bench` installs the peers and runs this. Leave the machine otherwise idle.
The manifest is that of error_rates.py; its recordings must be 16 kHz mono and in English.
"""

import argparse
import json
import os
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
import soxr
from error_rates import read_manifest, score
from peers import chart, rwkv_files, whisper_files
from peers.timing import in_turns, run, warm

from runner.backends.host import usable_cores
from runner.weights.whisper import open_whisper

RUNNER = Path(sys.executable).with_name("runner")
PEER = (sys.executable, Path(__file__).with_name("peers") / "run.py")
THREADS = usable_cores()
PROMPT_TOKENS, NEW_TOKENS, BATCH = 512, 128, 16
BITS = {16: ("auto", "F16"), 8: ("int8", "Q8_0"), 4: ("int4", "Q4_0")}
# Holds our kernels, CTranslate2's, and the two libraries that it multiplies with.
AVX2 = {"RUNNER_KERNELS": "avx2"} | dict.fromkeys(
    ("CT2_FORCE_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS", "ONEDNN_MAX_CPU_ISA"), "AVX2"
)


def whisper(
    size: str,
    recordings: list[dict],
    folder: Path,
    rounds: int,
    peers: list[tuple],
    avx2: bool = False,
) -> dict:
    """Each contender transcribes all the recordings in one process."""
    paths, truth = [each["path"] for each in recordings], " ".join(r["text"] for r in recordings)

    def timed(model: Path, *command: object) -> dict:
        warm(model)
        result = run(*command, environment=AVX2 if avx2 else {})
        text = " ".join(json.loads(line)["text"] for line in result["output"].splitlines())
        errors = 100 * score([truth], [text]).rate
        return {"seconds": result["seconds"], "peak_mb": result["peak_mb"], "errors": errors}

    contenders = {}
    for precision in ("int8", "auto") if size != "turbo" else ("int8",):
        command = [RUNNER, "whisper", *paths, "--model", size, "--precision", precision]
        command += ["--backend", "accelerate", "--language", "en", "--format", "jsonl"]
        published = open_whisper(size).tokenizer.parent
        contenders[f"runner {precision}"] = partial(timed, published, *command)
    for kind, batch in peers:
        if batch is None:
            model = whisper_files.for_whisper_cpp(size, kind, folder)
            name, command = f"whisper.cpp {kind.lower()}", ["whisper_cpp", model, THREADS]
        else:
            model = whisper_files.for_faster_whisper(size, kind, folder)
            name = f"faster-whisper {kind} {'batched' if batch > 1 else 'sequential'}"
            command = ["faster_whisper", model, THREADS, kind, batch]
        contenders[name] = partial(timed, model, *PEER, *command, *paths)
    return in_turns(contenders, rounds)


def as_mp3(recording: dict, folder: Path) -> dict:
    """In stereo at 44.1 kHz."""
    samples, rate = soundfile.read(recording["path"])
    samples = soxr.resample(samples, rate, 44100)
    soundfile.write(path := folder / "long.mp3", np.stack([samples, samples], axis=1), 44100)
    return recording | {"path": path}


def generate(model: Path, precision: str, *options: object) -> dict:
    warm(model)
    command = [RUNNER, "rwkv", "--model", model, "--precision", precision, *options]
    command += ["--backend", "accelerate", "--temperature", 0, "--ignore-eos", "-n", NEW_TOKENS]
    return run(*command, "--format", "jsonl" if "--batch" in options else "json")


def rwkv(size: str, folder: Path, rounds: int) -> dict:
    def speeds(result: dict) -> dict:
        timings = result["timings"]
        rates = PROMPT_TOKENS / timings["prefill_s"], NEW_TOKENS / timings["decode_s"]
        return {"prefill": rates[0], "decode": rates[1], "peak_mb": result["peak_mb"]}

    def ours(precision: str) -> dict:
        # The prompt's last token is read by the first decoding step.
        prompt = " the" * (PROMPT_TOKENS + 1)
        return speeds(generate(rwkv_files.for_runner(size, folder), precision, "--prompt", prompt))

    def theirs(model: Path) -> dict:
        warm(model)
        return speeds(run(*PEER, "llama_cpp", model, PROMPT_TOKENS, NEW_TOKENS, THREADS))

    contenders = {}
    for precision, kind in BITS.values():
        model = rwkv_files.for_llama_cpp(size, kind, folder)
        contenders[f"runner {precision}"] = partial(ours, precision)
        contenders[f"llama.cpp {kind}"] = partial(theirs, model)
    return in_turns(contenders, rounds)


def sharing(folder: Path, rounds: int) -> dict:
    """Total tokens/s when RWKV-7 0.1B serves a batch, and when two runners share the cores."""
    model = rwkv_files.for_runner("0.1B", folder)
    prompts = folder / "batch.jsonl"
    prompts.write_text("".join(json.dumps({"prompt": str(n)}) + "\n" for n in range(BATCH)))

    def rate(precision: str, streams: int, *options: object) -> float:
        return streams * NEW_TOKENS / generate(model, precision, *options)["timings"]["decode_s"]

    def measure(precision: str) -> dict:
        one = partial(rate, precision, 1, "--prompt", "1")
        alone, batch = one(), rate(precision, BATCH, "--batch", prompts, "--batch-size", BATCH)
        with ThreadPoolExecutor(2) as pair:
            slower = min(pair.map(lambda _: one(), range(2)))
        return {"alone": alone, "batch": batch, "each of two": slower}

    return in_turns({f"runner {name}": partial(measure, name) for name in ("auto", "int8")}, rounds)


def show(title: str, results: dict) -> None:
    columns = [key for key in next(iter(results.values())) if key != "spread"]
    print(f"\n| {title} | {' | '.join(columns)} |\n|{' --- |' * (len(columns) + 1)}")
    for name, row in results.items():
        cells = [
            "{:.4g} ({:.4g} to {:.4g})".format(row[key], *row["spread"][key]) for key in columns
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--manifest", type=Path, help="without one, Whisper is left out")
    parser.add_argument("--long", default="long/two-chapters.flac", help="a file in the manifest")
    parser.add_argument("--short", default="jfk-16k.flac", help="a file in the manifest")
    parser.add_argument("--clips", default="short/", help="a folder in the manifest")
    parser.add_argument("--only", nargs="+", default=[""], help="words from the tables' titles")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path("build/bench"), help="for model files")
    arguments = parser.parse_args()
    folder, rounds = arguments.folder, arguments.rounds
    folder.mkdir(parents=True, exist_ok=True)
    # Built from source, pywhispercpp leaves its libraries where it does not look for them.
    os.environ["LD_LIBRARY_PATH"] = sysconfig.get_path("platlib")

    tables = {f"RWKV-7 {size}": partial(rwkv, size, folder, rounds) for size in rwkv_files.SIZES}
    tables["Sharing"] = partial(sharing, folder, rounds)
    start = {"runner --help": lambda: {"seconds": run(RUNNER, "--help")["seconds"]}}
    tables["Start"] = partial(in_turns, start, 5 * rounds)
    if arguments.manifest:
        groups = read_manifest(arguments.manifest).values()
        recordings = {entry["file"]: entry for group in groups for entry in group}
        long, short = recordings[arguments.long], recordings[arguments.short]
        clips = [each for name, each in recordings.items() if name.startswith(arguments.clips)]
        mp3 = as_mp3(long, folder)
        batched, sequential, cpp = ("int8", 8), ("int8", 1), ("Q8_0", None)
        tables |= {
            f"Whisper {size}, {title}": partial(whisper, size, files, folder, *rest)
            for size, title, files, *rest in [
                ("base", "short", [short], 2 * rounds, [batched, cpp]),
                ("base", "long", [long], rounds, [batched, ("float32", 8), sequential, cpp]),
                ("base", "MP3", [mp3], rounds, [batched]),
                ("base", "MP3, AVX2", [mp3], rounds, [batched], True),
                ("base", "folder", clips, rounds, [batched]),
                ("turbo", "long", [long], rounds, [batched]),
            ]
        }

    stored = folder / "results.json"
    results = json.loads(stored.read_text()) if stored.exists() else {}
    for title, measure in tables.items():
        if any(word in title for word in arguments.only):
            results[title] = measure()
            show(title, results[title])
            stored.write_text(json.dumps(results))
    chart.draw(results, folder / "speed.svg")


if __name__ == "__main__":
    main()

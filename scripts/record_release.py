"""Record the installed release's public surface and stored files, for tests/test_promises.py.

    python scripts/record_release.py

It writes tests/data/releases/VERSION, which is committed and never changed again.
"""

import dataclasses
import inspect
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

import runner
from runner.cli.commands import group
from runner.speech.options import SpeechOptions
from runner.text.options import TextOptions
from runner.transcripts.rules import SubtitleRules

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from support import ROOT, RUNNER, release
from support.text import write_model

# What the methods of each class take as `**options`, with the defaults.
KEYWORDS = {
    name: dataclasses.asdict(options())
    for name, options in (
        ("Rwkv", TextOptions),
        ("Whisper", SpeechOptions),
        ("Transcript", SubtitleRules),
    )
}
# The public members of a class that also has some which docs/api.md leaves out.
DOCUMENTED = {"RwkvState": ["position", "save"]}
_TEXT = KEYWORDS["Rwkv"] | {"model": "rwkv", "max_tokens": 4, "n": 2, "stop": ["never"]}
_CHAT = {"messages": [{"role": "developer", "content": "Hi"}, {"role": "user", "content": "Hi"}]}
_LOGPROBS = {"logprobs": True, "top_logprobs": 2}
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_AUDIO = {"model": "whisper-1", "language": "en", "prompt": "Hi.", "temperature": "0"}
_AUDIO |= {"vad": "true", "fallback": "false", "beam_size": "2", "seed": "1"}
_AUDIO |= {"start": "0", "end": "4", "track": "1", "channel": "1", "vad_threshold": "0.4"}
_WORDS = {"response_format": "verbose_json", "timestamp_granularities[]": "word"}
REQUESTS = [
    *({"route": f"GET {path}"} for path in ("/health", "/v1/models", "/v1/models/demo")),
    *({"route": f"GET {path}"} for path in ("/v1/models/absent", "/metrics", "/tokenizer_info")),
    {"route": "POST /tokenize", "json": {"prompt": "a"}},
    {"route": "POST /detokenize", "json": {"tokens": [97]}},
    *(
        {"route": "POST /v1/completions", "json": _TEXT | more}
        for more in ({"prompt": ["a", [1]], "echo": True}, {"prompt": "a", **_STREAM})
    ),
    {"route": "POST /v1/completions", "json": {"prompt": "a", "max_tokens": 4, "logprobs": 0}},
    {"route": "POST /v1/chat/completions", "json": _CHAT | _LOGPROBS | {"max_tokens": 4}},
    {"route": "POST /v1/chat/completions", "json": _TEXT | _CHAT | _STREAM | {"think": True}},
    {"route": "POST /v1/chat/completions", "json": _CHAT | {"max_completion_tokens": 4}},
    *(
        {"route": "POST /v1/audio/transcriptions", "form": form}
        for form in (
            _AUDIO,
            _WORDS,
            {"stream": "true"},
            *({"response_format": name} for name in ("text", "srt", "vtt")),
        )
    ),
    {"route": "POST /v1/audio/translations", "form": {"response_format": "verbose_json"}},
]
# For options that a number would not suit.
VALUES = {"backends": "cpu", "host": "127.0.0.1", "language": "en", "ray": "local"}
# Each is run with `--format json`, from the repository's root.
REPORTS = [
    "backends",
    "format tests/data/v1.transcript.json",
    "rwkv --model demo --prompt It -n 4",
    "rwkv --model demo --prompt It -n 4 --logprobs 2",
    "rwkv --model demo --prompt It --score",
    "whisper --model tiny samples/hello.wav --word-timestamps",
    "compare rwkv --model demo --prompt It -n 4 --backends auto,auto",
    "compare whisper --model tiny samples/hello.wav --backends auto,auto",
    "bench rwkv --model demo --prompt-tokens 4 -n 4 --runs 1 --warmup 0 --backends auto",
    "bench whisper --model tiny samples/hello.wav -n 4 --runs 1 --warmup 0 --backends auto",
]
# The options of each run that leaves a journal, by its output.
JOURNALS = {
    "batched.srt": "--batch-size 1 --max-line-width 42",
    "sequential.json": "--no-vad --language en",
}


def run(*arguments: object, cwd: Path = ROOT) -> bytes:
    return subprocess.check_output([RUNNER, *map(str, arguments)], cwd=cwd)


def commands(command: click.Command, *path: str) -> Iterator[tuple[str, list[str]]]:
    """Each command, and every spelling of its options with each choice, or a value that fits."""
    spellings = []
    for option in command.params:
        if isinstance(option, click.Option) and not option.is_eager:
            for name in option.opts + option.secondary_opts:
                fitting = VALUES.get(option.name, "0.5" if option.type is click.FLOAT else "2")
                values = [""] if option.is_flag else getattr(option.type, "choices", [fitting])
                joint = "=" if name.startswith("--") and not option.is_flag else ""
                spellings += [name + joint + value for value in values]
    yield " ".join(path), spellings
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from commands(command.get_command(context, name), *path, name)


def signature(function: Callable[..., Any], owner: str = "") -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    takes_options = any(p.kind is p.VAR_KEYWORD for p in parameters)
    return {
        "positional": release.positional(function),
        "defaults": defaults | (KEYWORDS[owner] if takes_options else {}),
    }


def api(work: Path) -> dict[str, Any]:
    instances, _ = release.examples(work)
    classes, calls = {}, {}
    for name in runner.__all__:
        if not inspect.isclass(public := getattr(runner, name)):
            calls[name] = signature(public)
        elif issubclass(public, Exception):
            classes[name] = {"bases": [base.__name__ for base in public.__mro__[1:-2]]}
        else:
            instance = instances[name]
            members = [m for m in dir(instance) if m[0] != "_" or m in ("__iter__", "__next__")]
            members = DOCUMENTED.get(name, members)
            fields = [field for field in release.fields(instance) if field in members]
            classes[name] = {"members": members, "fields": fields}
            for member in members:
                if member[0] != "_" and inspect.ismethod(method := getattr(instance, member)):
                    calls[f"{name}.{member}"] = signature(method, name)
    return {"names": runner.__all__, "classes": classes, "calls": calls}


def store_models(folder: Path, work: Path) -> dict[str, Any]:
    """Returns what the stored files give."""
    demo = runner.load_rwkv("demo", backend="cpu")
    reading = demo.generate(release.PROMPT, max_tokens=0)
    reading.read()
    reading.state.save(folder / "rwkv.state")
    source = write_model(work / "random.safetensors")
    runner.convert(source, folder / "converted", precision="int8")
    converted = runner.load_rwkv(folder / "converted", backend="cpu")
    run("compare", "rwkv", "-m", "demo", "-p", release.PROMPT, "-n", 8, "--backends", "cpu",
        "--save", folder / "baseline.json")  # fmt: skip
    return {
        "state": {
            "position": reading.state.position,
            "text": demo.generate(" the", state=reading.state, **release.GREEDY).read(),
            "log_likelihood": demo.score(" the sea", state=reading.state).log_likelihood,
        },
        "converted": {"log_likelihood": converted.score(list(range(1, 33))).log_likelihood},
    }


def store_transcripts(folder: Path, work: Path) -> None:
    release.write_talk(work / "talk.wav")
    for output in ("transcript.json", "transcript.srt"):
        run(
            "whisper",
            "-m",
            "tiny",
            "talk.wav",
            "--word-timestamps",
            "-o",
            folder / output,
            cwd=work,
        )
    for output, options in JOURNALS.items():
        arguments = [
            "whisper",
            "-m",
            "tiny",
            "talk.wav",
            "-o",
            output,
            "--resume",
            *options.split(),
        ]
        journal = work / ".runner-resume" / f"{output}.journal"
        with subprocess.Popen([RUNNER, *arguments], cwd=work) as process:
            while not (journal.exists() and b"Hello" in journal.read_bytes()):
                time.sleep(0.001)
            process.kill()
        shutil.copy(journal, folder / f"{output}.half-done.journal")
        run(*arguments, cwd=work)
        shutil.copy(journal, folder / f"{output}.finished.journal")


def main() -> None:
    os.environ.pop("RUNNER_BACKEND", None)
    folder = ROOT / "tests/data/releases" / runner.__version__
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as work, release.served() as address:
        store_transcripts(folder, Path(work))
        record = api(Path(work)) | store_models(folder, Path(work)) | {"journals": JOURNALS}
        record["commands"] = dict(commands(group))
        record["requests"] = [each | {"answer": release.ask(address, each)} for each in REQUESTS]
    record["reports"] = {
        line: sorted(release.shape(json.loads(run(*line.split(), "--format", "json"))))
        for line in REPORTS
    }
    (folder / "release.json").write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()

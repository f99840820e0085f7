"""`runner serve`."""

import re
from collections.abc import Callable
from typing import Any

import click

from runner.cli import options, rwkv, terminal
from runner.cli.options import Command
from runner.errors import BackendError, UsageError
from runner.server.limits import Limits
from runner.speech.options import SpeechOptions
from runner.text.options import MAX_BATCH_SIZE

_EXTRA = ("prometheus_client", "pydantic", "starlette", "uvicorn", "python_multipart")


def _limit(name: str, text: str, most: int | None = None) -> Callable[[Command], Command]:
    default = getattr(Limits, name.replace("-", "_"))
    return click.option(
        f"--{name}",
        type=click.IntRange(1, most),
        default=default,
        metavar="N",
        help=f"{text} Default: {default}.",
    )


@click.command("serve")
@click.option("--rwkv", metavar="MODEL", help="Serve this model for completions and chat.")
@click.option("--whisper", metavar="MODEL", help="Serve this model for audio.")
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="Default: 8000.")
@click.option(
    "--api-key", envvar="RUNNER_API_KEY", help="Require this key. Default: $RUNNER_API_KEY."
)
@click.option(
    "--allow-origin",
    "origins",
    metavar="URL",
    multiple=True,
    help="Let pages from this site use the server; repeatable, and * is any.",
)
@click.option(
    "--load-state", type=options.PATH, metavar="FILE", help="Start each text from this RWKV state."
)
@rwkv.cache_option
@_limit("batch-size", "RWKV rows decoded together.", MAX_BATCH_SIZE)
@_limit("max-queue", "Requests in hand for each model.")
@_limit("max-prompt-tokens", "In one request.")
@_limit("max-upload-mb", "For one recording.")
@_limit("max-audio-minutes", "For one recording.")
@click.option("--tokenizer", metavar="world|neox|bytes|PATH", help="RWKV's, if not its own.")
@options.of(SpeechOptions, "speaker_model")
@click.option("--revision", help="A branch, tag or commit, when one model is served.")
@options.offline
@options.backend
@options.precision
@options.threads
@options.random_seed("For requests that send none. Default: 0.", 0)
@options.quiet
def command(host: str, port: int, api_key: str | None, seed: Any, **values: Any) -> None:
    """Keep models loaded behind OpenAI's HTTP API."""
    names = {kind: name for kind in ("rwkv", "whisper") if (name := values.pop(kind))}
    loading, tokenizer = options.take(values, *options.LOADING), values.pop("tokenizer")
    speaker_model = values.pop("speaker_model")
    origins, load_state = values.pop("origins"), values.pop("load_state")
    quiet = values.pop("quiet")
    if not names:
        raise UsageError("name what to serve: --rwkv MODEL, --whisper MODEL, or both")
    if speaker_model is not None and "whisper" not in names:
        raise UsageError("--speaker-model needs --whisper MODEL")
    if loading["revision"] and len(names) > 1:
        raise UsageError("--revision belongs to one repo; serve one model, or use local folders")
    if load_state and "rwkv" not in names:
        raise UsageError("--load-state needs --rwkv")
    if wrong := [each for each in origins if not re.fullmatch(r"\*|null|[\w+.-]+://[^/]+/?", each)]:
        raise UsageError(f"--allow-origin takes a site such as https://example.com, not {wrong[0]}")
    if api_key is not None and not api_key.strip():
        raise UsageError("--api-key is empty; give a key, or leave the option out")
    try:
        from runner.server import running
        from runner.server.service import Served
        from runner.speech.model import WhisperModel
        from runner.speech.speaker_models import speaker_models
        from runner.text.model import RwkvModel
        from runner.text.state import read_state
    except ImportError as error:
        if (error.name or "").partition(".")[0] not in _EXTRA:
            raise
        raise BackendError(
            "`runner serve` needs the optional server packages.\n"
            "In your clone of runner, run: pip install '.[serve]'"
        ) from error

    with running.listen(host, port, api_key) as listener:
        models, state = {}, read_state(load_state) if load_state else None
        if name := names.get("rwkv"):
            model = RwkvModel.load(name, tokenizer=tokenizer, **loading)
            models["rwkv"], state = Served(name, model), model.checked(state)
        if name := names.get("whisper"):
            whisper = WhisperModel.load(name, **loading)
            if speaker_model is not None:
                speaker_models(whisper, SpeechOptions(speaker_model=speaker_model))
            models["whisper"] = Served(name, whisper, speaker_model)
        key = api_key and api_key.strip()
        server = running.Server(models, Limits(**values), key, seed, state, origins)
        terminal.emit(f"Serving {' and '.join(names.values())} at {running.url_of(listener)}\n")
        if not quiet:
            running.log_requests()
        server.run(listener)

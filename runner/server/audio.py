"""/v1/audio/transcriptions and /v1/audio/translations."""

import json
import math
from collections.abc import AsyncIterator
from typing import Any, BinaryIO

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.requests import Request
from starlette.responses import Response

from runner import Segment
from runner.audio import AudioOptions, open_audio
from runner.options import declared
from runner.server.limits import Limits
from runner.server.protocol import ApiError, Fields, event_stream, json_response
from runner.server.service import Service, cleanup
from runner.server.worker import AudioJob, too_long
from runner.speech.model import WhisperModel
from runner.speech.options import SpeechOptions
from runner.speech.transcriber import Transcriber
from runner.transcripts import FORMATS, render
from runner.transcripts.formats import segment_fields

_FORMATS = ("json", "text", "srt", "vtt", "verbose_json")
_GRANULARITIES = "timestamp_granularities[]"
# Every option is a field, but for those that OpenAI spells otherwise, or that are the server's.
_NOT_FIELDS = ("task", "initial_prompt", "word_timestamps", "live", "batch_size", "raw_rate")
_OWN = {each.name: each.kind for each in declared(SpeechOptions) if each.name not in _NOT_FIELDS}
# A form's values are all text. These fields hold JSON values.
_TYPED = {"stream", "temperature", *(name for name, kind in _OWN.items() if kind is not str)}
# Temperature 0 is OpenAI's name for the fallback, which starts there.
_NEUTRAL: dict[str, tuple[object, ...]] = {"temperature": (0, 0.0), "chunking_strategy": ("auto",)}


async def respond(service: Service, task: str, request: Request) -> Response:
    limited = service.admit(request, "whisper", service.limits.max_upload_mb)
    form = await cleanup(request).enter_async_context(limited.form(max_files=1, max_fields=32))
    fields = Fields({name: _value(name, value) for name, value in form.items()})
    model: WhisperModel = service.find("whisper", fields.take("model", str))
    if not isinstance(upload := fields.take("file"), UploadFile):
        raise ApiError(400, "send the audio as the file field of a multipart form", "file")
    style, streamed = fields.take("response_format", str, "json"), fields.take("stream", bool)
    fields.take(_GRANULARITIES)
    granularities = form.getlist(_GRANULARITIES)
    _check_style(style, streamed, granularities)
    own = {
        name: fields.take(name, object if kind is float else kind) for name, kind in _OWN.items()
    }
    given: dict[str, Any] = {name: value for name, value in own.items() if value is not None}
    given.setdefault("seed", service.seed)
    prompt, words = fields.take("prompt", str), "word" in granularities
    options = SpeechOptions(task=task, initial_prompt=prompt, word_timestamps=words, **given)
    fields.finish(_NEUTRAL)
    await run_in_threadpool(model.check, options)
    await run_in_threadpool(_check_audio, upload.file, options, service.limits)

    job = AudioJob(upload.file, options, bool(streamed))
    pieces = service.start(request, job)
    if streamed:
        return await event_stream(_events(pieces))
    segments = [segment async for segment in pieces]
    assert job.transcriber is not None
    if style in ("json", "verbose_json"):
        body = {"text": _text(segments)}
        if style == "verbose_json":
            body |= {"task": task} | _details(job.transcriber, segments, words)
        seconds = math.ceil((job.transcriber.duration or 0) - float(options.start or 0))
        return json_response(body | {"usage": {"type": "duration", "seconds": seconds}})
    writer = FORMATS[style]()
    return Response("".join(render(writer, segments, {})), media_type=writer.media_type)


def _value(name: str, value: str | UploadFile) -> Any:
    if isinstance(value, str) and name in _TYPED:
        try:
            return json.loads(value[:40].lower())
        except ValueError:
            pass
    return value or None  # an HTML form sends its empty fields


def _check_style(style: str, streamed: bool | None, granularities: list[Any]) -> None:
    if style not in _FORMATS:
        message = f"response_format must be one of {', '.join(_FORMATS)}"
        raise ApiError(400, message, "response_format")
    if streamed and style not in ("json", "text"):
        raise ApiError(400, f"a stream carries text alone, not {style}", "stream")
    known = all(each in ("word", "segment") for each in granularities)
    if not known or (granularities and style != "verbose_json"):
        message = "timestamp_granularities takes word and segment, and needs verbose_json"
        raise ApiError(400, message, "timestamp_granularities")


def _check_audio(file: BinaryIO, options: AudioOptions, limits: Limits) -> None:
    """Refuse from the header alone, rather than after a wait in the queue."""
    with open_audio(file, options) as audio:
        if min(audio.duration or 0, float(options.end or math.inf)) > 60 * limits.max_audio_minutes:
            raise too_long(limits)
    file.seek(0)


def _text(segments: list[Segment]) -> str:
    return "".join(segment.text for segment in segments).lstrip()


def _details(transcriber: Transcriber, segments: list[Segment], words: bool) -> dict[str, Any]:
    details: dict[str, Any] = {
        "language": transcriber.language or "",
        "duration": transcriber.duration,
        "segments": [segment_fields(segment) for segment in segments],
    }
    if words:
        details["words"] = [
            {"word": word.word.strip(), "start": word.start, "end": word.end}
            for segment in segments
            for word in segment.words or ()
        ]
    return details


async def _events(pieces: AsyncIterator[Segment]) -> AsyncIterator[object]:
    segments: list[Segment] = []
    async for segment in pieces:
        delta = segment.text if segments else segment.text.lstrip()
        segments.append(segment)
        yield {"type": "transcript.text.delta", "delta": delta}
    yield {"type": "transcript.text.done", "text": _text(segments)}

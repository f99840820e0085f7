"""/v1/audio/transcriptions and /v1/audio/translations."""

import json
import math
from collections.abc import AsyncIterator
from typing import Any, BinaryIO, Literal

from pydantic import ConfigDict, Field, create_model, model_validator
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData, UploadFile
from starlette.requests import Request
from starlette.responses import Response

from runner import Segment
from runner.audio import AudioOptions, open_audio
from runner.options import declared
from runner.server.admission import cleanup
from runner.server.limits import Limits
from runner.server.protocol import ApiError, Body, event_stream, json_response
from runner.server.service import Service
from runner.server.worker import AudioJob, too_long
from runner.speech.model import WhisperModel
from runner.speech.options import SpeechOptions
from runner.speech.speaker_models import speaker_models
from runner.speech.transcriber import Transcriber
from runner.text.options import resolved_seed
from runner.transcripts import FORMATS, render
from runner.transcripts.formats import segment_fields

# Every option is a field, but for those that OpenAI spells otherwise, or that are the server's.
_NOT_FIELDS = ("task", "initial_prompt", "word_timestamps", "live", "batch_size", "raw_rate")
_OWN = [
    each for each in declared(SpeechOptions) if each.name not in (*_NOT_FIELDS, "speaker_model")
]


class _OpenAiFields(Body):
    """A form's values are all text, which these types parse."""

    model_config = ConfigDict(strict=False, arbitrary_types_allowed=True)

    file: UploadFile
    model: str | None = None
    prompt: str | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json", "diarized_json"] = "json"
    timestamp_granularities: list[Literal["word", "segment"]] = Field(default_factory=list)
    stream: bool = False
    chunking_strategy: Literal["auto"] = "auto"

    @model_validator(mode="after")
    def _check_style(self) -> "_OpenAiFields":
        if self.stream and self.response_format not in ("json", "text", "diarized_json"):
            raise ApiError(
                400, f"a stream carries text alone, not {self.response_format}", "stream"
            )
        if self.timestamp_granularities and self.response_format != "verbose_json":
            message = "timestamp_granularities needs verbose_json"
            raise ApiError(400, message, "timestamp_granularities")
        return self


_option_fields: dict[str, Any] = {each.name: (each.kind | None, None) for each in _OWN}
AudioBody = create_model("AudioBody", __base__=_OpenAiFields, **_option_fields)


async def respond(service: Service, task: str, request: Request) -> Response:
    limited = service.admit(request, "whisper")
    if not request.headers.get("content-type", "").lower().startswith("multipart/"):
        raise ApiError(
            400, "file is missing: send a multipart form, as curl -F file=@a.wav does", "file"
        )
    form = await cleanup(request).enter_async_context(limited.form(max_files=1, max_fields=64))
    body = AudioBody.parse(_values(form))
    model: WhisperModel = service.find("whisper", body.model)
    upload, style, streamed = body.file, body.response_format, body.stream
    given = body.model_dump(include={each.name for each in _OWN}, exclude_none=True)
    given.setdefault("seed", resolved_seed(service.seed))
    if style == "diarized_json" and given.get("channel") != "each":
        given["diarize"] = True
    if given.get("diarize") or "speakers" in given:
        given["speaker_model"] = service.models["whisper"].speaker_model
    words = "word" in body.timestamp_granularities
    options = SpeechOptions(task=task, initial_prompt=body.prompt, word_timestamps=words, **given)
    if options.diarize and style == "json":
        raise ApiError(400, "json shows no speakers; ask for diarized_json", "response_format")
    await run_in_threadpool(model.resolved, options)
    await run_in_threadpool(_check_audio, upload.file, options, service.limits)
    if options.diarize:
        await run_in_threadpool(speaker_models, model, options)  # a download holds nobody up

    job = AudioJob(upload.file, options, streamed)
    pieces = service.start(request, job)
    cleanup(request).callback(lambda: service.monitor.audio_seconds.inc(job.seconds))
    if streamed:
        return await event_stream(_events(job, pieces, style == "diarized_json"))
    segments = [segment async for segment in pieces]
    assert job.transcriber is not None
    if style.endswith("json"):
        answer: dict[str, Any] = {"text": _text(segments)}
        if style == "verbose_json":
            answer |= {"task": task} | _details(job.transcriber, segments, words)
        elif style == "diarized_json":
            spoken = list(map(_diarized, segments))
            answer |= {"task": task, "duration": job.transcriber.duration, "segments": spoken}
        usage = {"type": "duration", "seconds": math.ceil(job.seconds)}
        return json_response(answer | {"usage": usage} | _warnings(job))
    writer = FORMATS[style]()
    headers = {f"Runner-{name}": json.dumps(texts) for name, texts in _warnings(job).items()}
    return Response("".join(render(writer, segments, {})), 200, headers, writer.media_type)


def _warnings(job: AudioJob) -> dict[str, list[str]]:
    """What the command would say on stderr of damage, other tracks and the like."""
    problems = job.transcriber.problems if job.transcriber else []
    return {"warnings": [f"the audio {problem}" for problem in problems]} if problems else {}


def _values(form: FormData) -> dict[str, Any]:
    """A name that ends in [] is a list's. An HTML form sends empty fields: they say nothing."""
    return {
        name.removesuffix("[]"): form.getlist(name) if name.endswith("[]") else form[name] or None
        for name in form
    }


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
        **{name: transcriber.summary()[name] for name in ("language_probability", "skipped")},
        "segments": [segment_fields(segment) for segment in segments],
    }
    if words:
        details["words"] = [
            {"word": word.word.strip(), "start": word.start, "end": word.end}
            for segment in segments
            for word in segment.words or ()
        ]
    return details


def _diarized(segment: Segment) -> dict[str, Any]:
    own = {name: getattr(segment, name) for name in ("start", "end", "speaker", "text")}
    return {"type": "transcript.text.segment", "id": f"seg_{segment.id}", **own}


async def _events(
    job: AudioJob, pieces: AsyncIterator[Segment], diarized: bool
) -> AsyncIterator[object]:
    segments: list[Segment] = []
    async for segment in pieces:
        delta = segment.text if segments else segment.text.lstrip()
        segments.append(segment)
        yield {"type": "transcript.text.delta", "delta": delta}
        if diarized:
            yield _diarized(segment)
    yield {"type": "transcript.text.done", "text": _text(segments)} | _warnings(job)

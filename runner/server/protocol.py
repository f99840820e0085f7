"""What all routes share of OpenAI's protocol: errors, fields and event streams."""

import errno
import json
import re
import reprlib
from collections.abc import AsyncIterator
from difflib import get_close_matches
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from starlette.responses import Response, StreamingResponse

from runner.errors import InputError, RunnerError, UsageError
from runner.server.limits import Limits

Parsed = TypeVar("Parsed", bound="Body")

MAX_FIELDS = 256
_TYPE_NAME = re.compile(r"str|int|bool|\w[\w-]*\[.*")
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_SHORTAGES = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE, errno.ENFILE


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, UsageError | InputError):
            return cls(400, str(error))
        if isinstance(error, RunnerError):
            return cls(500, str(error))
        if isinstance(error, MemoryError):
            return cls(503, "the server is out of memory; try again shortly")
        if isinstance(error, OSError) and error.errno in _SHORTAGES:
            return cls(503, f"the server cannot store the request: {error.strerror}")
        return cls(500, f"the server failed with {type(error).__name__}; its log has the cause")

    def copy(self) -> "ApiError":
        error = self.body["error"]
        return ApiError(self.status, str(self), error["param"], error["code"])

    def response(self) -> Response:
        response = json_response(self.body, self.status)
        if self.status in (429, 503):
            response.headers["Retry-After"] = "1"
        elif self.status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        return response


def shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down")


def parse_json(data: bytes, limits: Limits) -> Any:
    """None if it is not JSON. Values are counted first: they take far more than their text."""
    text = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    outside_strings = text[~np.logical_xor.accumulate(text == ord('"'))].tobytes()
    for marks, most, what in (
        (b"{[", limits.max_containers, "objects and arrays"),
        (b",", limits.max_prompt_tokens + 4 * limits.max_containers, "values"),
    ):
        if sum(map(outside_strings.count, marks)) > most:
            raise ApiError(400, f"the request is over the limit of {most} {what}")
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None


def json_response(body: object, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


async def event_stream(events: AsyncIterator[object]) -> Response:
    """Server-sent events. The first is awaited here, so that an early failure gets its status."""
    first = await anext(events)

    async def lines() -> AsyncIterator[str]:
        yield f"data: {json.dumps(first)}\n\n"
        try:
            async for event in events:
                yield f"data: {json.dumps(event)}\n\n"
        except ApiError as error:
            yield f"data: {json.dumps(error.body)}\n\n"
        else:
            yield "data: [DONE]\n\n"

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(lines(), headers=headers, media_type="text/event-stream")


class Body(BaseModel):
    """A request, or a part of one. A field that it lacks would be ignored, so is refused."""

    model_config = ConfigDict(extra="forbid", strict=True, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        if len(values) > MAX_FIELDS:
            raise ApiError(400, f"an object of the request has over {MAX_FIELDS} fields")
        return {name: value for name, value in values.items() if value is not None}

    @classmethod
    def parse(cls: type[Parsed], values: Any) -> Parsed:
        """The first fault is raised as OpenAI's error, with the field's name as its `param`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            # A union fails once for each of its types; the one that got furthest was meant.
            faults = error.errors(include_url=False)
            field = faults[0]["loc"][:1]
            fault = max((f for f in faults if f["loc"][:1] == field), key=lambda f: len(f["loc"]))
        if not field:
            raise ApiError(400, "the request's body must be a JSON object")
        # A union's members are in the path too, under their types' names.
        names = (str(part)[:40] for part in fault["loc"])
        path = ".".join(name for name in names if not _TYPE_NAME.fullmatch(name))
        param, value = str(field[0])[:40], reprlib.repr(fault["input"])
        if fault["type"] == "missing":
            raise ApiError(400, f"{path} is missing", param)
        if fault["type"] == "extra_forbidden":
            message = f"{path} = {value} is not supported; leave it out"
            if meant := get_close_matches(path, cls.model_fields, 1):
                message += f", or did you mean {meant[0]}?"
        elif fault["type"] == "is_instance_of":
            message = f"{path} must be an uploaded file, as curl -F {path}=@a.wav sends it"
        else:
            message = f"{path}: {fault['msg']}, not {value}"
        unsupported = fault["type"] in ("extra_forbidden", "literal_error")
        raise ApiError(400, message, param, "unsupported_parameter" if unsupported else None)

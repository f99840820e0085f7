"""What each text route takes. Null is the same as leaving a field out."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, ConfigDict, Field, create_model, model_validator

from runner.options import declared
from runner.server.protocol import ApiError, Body
from runner.text.options import MAX_LOGPROBS, TextOptions

Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Item = TypeVar("Item")
Many = Annotated[list[Item], Field(fail_fast=True)]  # or a million faults would each be described
Unused = Annotated[Any, AfterValidator(lambda _: None)]  # not kept while the request runs
MAX_MESSAGES = 10_000


class _Loose(Body):
    """A part that clients send back with whatever they were given, here or elsewhere."""

    model_config = ConfigDict(extra="ignore")


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class JsonSchema(Body):
    name: str = ""
    description: str = ""
    strict: bool = True  # it is, either way
    document: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    document: dict[str, Any] | None = Field(None, alias="schema")  # llama.cpp's place for it


class _OpenAiFields(Body):
    model: str | None = None
    n: int = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_completion_tokens: int | None = None
    response_format: ResponseFormat | None = None
    repetition_penalty: float | None = None  # vLLM's name for `repeat_penalty`
    cache_prompt: bool = True  # llama.cpp's
    # These are no part of an answer.
    user: Unused = None
    metadata: Unused = None
    safety_identifier: Unused = None
    prompt_cache_key: Unused = None
    prompt_cache_retention: Unused = None
    store: bool = False
    service_tier: str = "auto"
    # These ask for nothing, at the only values that are taken.
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""
    modalities: Many[Literal["text"]] = Field(default_factory=list)
    parallel_tool_calls: bool = True


# Every option of `runner rwkv` under its Python name. `TextOptions` checks them.
OPTIONS = [each.name for each in declared(TextOptions) if each.name != "logprobs"]
_option_fields: dict[str, Any] = dict.fromkeys(OPTIONS, (Any, None))
TextBody: Any = create_model("TextBody", __base__=_OpenAiFields, **_option_fields)


class CompletionBody(TextBody):  # type: ignore[misc]
    """POST /v1/completions"""

    prompt: str | Many[int] | Many[str | Many[int]]
    echo: bool = False
    logprobs: Alternatives | Literal[False] = False
    top_logprobs: Literal[0] = 0
    reasoning_effort: Literal["none"] = "none"
    tools: list[Any] = Field([], max_length=0)
    tool_choice: Literal["none", "auto"] = "none"


class TextPart(_Loose):
    type: Literal["text", "input_text"] = "text"
    text: str


class Function(_Loose):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(_Loose):
    function: Function


class Message(_Loose):
    """`name`, `reasoning_content` and `tool_call_id` have no place in the models' format."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[TextPart] | None = None
    tool_calls: Many[ToolCall] = Field(default_factory=list)
    audio: None = None
    function_call: None = None
    images: list[Any] = Field([], max_length=0)


class Tool(_Loose):
    type: Literal["function"] = "function"
    function: dict[str, Any]


class TemplateArguments(Body):
    enable_thinking: bool | None = None


class ChatBody(TextBody):  # type: ignore[misc]
    """POST /v1/chat/completions"""

    messages: Many[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: Many[Tool] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    think: bool | None = None  # ours, which leaves the think block in `content` too
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] = "none"
    chat_template_kwargs: TemplateArguments = TemplateArguments()
    # vLLM's switches for a begun message. Here it is enough that the message is last.
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    @model_validator(mode="after")
    def _check(self) -> "ChatBody":
        begun = self.messages[-1].role == "assistant"
        for name, usual in (
            ("continue_final_message", begun),
            ("add_generation_prompt", not begun),
        ):
            if getattr(self, name) not in (None, usual):
                message = (
                    f"{name} cannot be honoured: only an assistant's last message is continued"
                )
                raise ApiError(400, message, name, "unsupported_parameter")
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        return self


class TokenizeBody(Body):
    """POST /tokenize"""

    model: str | None = None
    prompt: str
    add_special_tokens: bool = False  # RWKV's tokenizers add none


class DetokenizeBody(Body):
    """POST /detokenize"""

    model: str | None = None
    tokens: Many[int]

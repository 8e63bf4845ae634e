"""The bodies of requests, as OpenAI's API and text-embeddings-inference have them, and the form of an error."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from starlette.responses import JSONResponse

MOST_TEXTS, MOST_MESSAGES = 2048, 8192
MOST_STOPS, LONGEST_STOP = 16, 256

# Fields that we lack, with the values at which they change no answer. Any other value is refused.
IDLE: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("n", "best_of"), (1,)),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "top_logprobs"), (0,)),
    **dict.fromkeys(("tools", "functions", "tool_calls", "annotations"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    "echo": (False,),
    "logit_bias": ({},),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
}

# These change no answer at any value. A server has one model, whatever a request calls it.
IGNORED = {
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_retention", "include_obfuscation", "cache_control"),
}


class RequestError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return JSONResponse(self.body(), self.status, headers)


class Body(BaseModel):
    """A field that is null counts as absent."""

    model_config = ConfigDict(extra="ignore", strict=True, allow_inf_nan=False)
    idle: ClassVar[dict[str, tuple[Any, ...]]] = IDLE

    @model_validator(mode="before")
    @classmethod
    def refuse_unsupported(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        given = {name: value for name, value in fields.items() if value is not None}
        for name in given:
            if name not in cls.model_fields and name not in IGNORED and given[name] not in cls.idle.get(name, ()):
                raise RequestError(400, f"'{name[:80]}' is not supported", name[:80], "unsupported_parameter")
        return given

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            cause = first["msg"].removeprefix("Value error, ")
            raise RequestError(400, f"{place or 'the body'}: {cause}", place or None) from None


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def joined(content: Any) -> Any:
    """The text of a list of parts."""
    if not isinstance(content, list):
        return content
    for part in content:
        if not isinstance(part, dict) or part.get("type") != "text" or not isinstance(part.get("text"), str):
            kind = f"'{str(part.get('type'))[:40]}'" if isinstance(part, dict) else "none"
            raise ValueError(f"each part must be of the type 'text' and have a text, but one's type is {kind}")
    return "\n".join(part["text"] for part in content)


class Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(joined)]
    name: str | None = None

    def for_template(self) -> dict[str, str]:
        return self.model_dump(exclude_none=True) | {"role": "system" if self.role == "developer" else self.role}


class StreamOptions(Body):
    include_usage: bool = False


class Generation(Body):
    max_tokens: int | None = Field(None, ge=1, lt=1 << 31)
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: Annotated[list[Annotated[str, Field(max_length=LONGEST_STOP)]], BeforeValidator(as_list)] = Field(
        [], max_length=MOST_STOPS
    )
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def sampling(self) -> dict[str, Any]:
        return self.model_dump(include={"temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed"})


class ChatRequest(Generation):
    idle: ClassVar = IDLE | {"logprobs": (False,)}
    messages: list[Message] = Field(min_length=1, max_length=MOST_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1, lt=1 << 31)


def one_prompt(prompt: Any) -> Any:
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise ValueError("several prompts in one request are not supported")
        prompt = prompt[0]
    if not (isinstance(prompt, str) or (isinstance(prompt, list) and all(type(token) is int for token in prompt))):
        raise ValueError("it must be a text or a list of token ids")
    return prompt


class CompletionRequest(Generation):
    prompt: Annotated[str | list[int], BeforeValidator(one_prompt)]
    max_tokens: int | None = Field(16, ge=1, lt=1 << 31)


def only_texts(texts: Any) -> Any:
    if isinstance(texts, list) and texts and isinstance(texts[0], int | list):
        raise ValueError("token ids are not supported, since a client's are those of another model. Send texts")
    return as_list(texts)


class EmbeddingRequest(Body):
    input: Annotated[list[str], BeforeValidator(only_texts)] = Field(min_length=1, max_length=MOST_TEXTS)
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


class RerankRequest(Body):
    idle: ClassVar = {"truncation_direction": ("Right", "right")}
    query: str
    texts: list[str] = Field(min_length=1, max_length=MOST_TEXTS)
    truncate: bool = True
    raw_scores: bool = False
    return_text: bool = False

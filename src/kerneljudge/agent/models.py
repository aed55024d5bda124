"""Model access, as the loop sees it."""

from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path
from typing import Literal, Protocol

from pydantic import Field

from kerneljudge.agent.history import Conversation
from kerneljudge.agent.scripted import ScriptedModel
from kerneljudge.agent.trajectory import Effort, ModelInfo, Reply
from kerneljudge.common.records import Record

Api = Literal["chat", "responses", "anthropic", "openrouter"]
SCRIPTED = "scripted:"


class Model(Protocol):
    """Holds no state of a run, so many runs can share one, and a rate limiter can wrap it."""

    @property
    def info(self) -> ModelInfo: ...

    async def reply(self, conversation: Conversation) -> Reply:
        """One request, without retries: the loop makes those. Raises ProviderError."""
        ...


class ProviderError(Exception):
    """The provider gave no reply. The message is one line and holds no key."""

    def __init__(self, message: str, *, transient: bool = False, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.transient = transient
        self.retry_after_s = retry_after_s


class ContextError(ProviderError):
    """The request does not fit the model's context window."""


class ModelSpec(Record):
    # "provider:model" or "scripted:FILE"; with a base_url, the server's own name for the model.
    name: str
    base_url: str | None = None
    # What the server at base_url speaks.
    api: Api = "chat"
    # None is the provider's usual variable.
    api_key_env: str | None = None
    reasoning_effort: Effort | None = None
    max_output_tokens: int | None = Field(default=None, ge=1)
    request_timeout_s: float = Field(default=1800, gt=0)


def open_model(spec: ModelSpec) -> AbstractAsyncContextManager[Model]:
    """Raises UserError for an unknown provider, a missing key or a bad script."""
    if spec.name.startswith(SCRIPTED):
        return nullcontext(ScriptedModel.from_file(Path(spec.name.removeprefix(SCRIPTED))))
    # The providers' libraries take seconds to import.
    from kerneljudge.agent.providers import ProviderModel

    return ProviderModel(spec)

"""A kind: how one sort of job is identified, sent, judged and followed up."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, InstanceOf, JsonValue, StringConstraints, model_validator

from retryledger.adapters.config import placeholders
from retryledger.adapters.payloads import Payload
from retryledger.domain.identity import usual_method
from retryledger.domain.job import Job
from retryledger.domain.policy import Policy
from retryledger.domain.settings import OptionalCount, Settings
from retryledger.domain.text import TOKEN, check_header
from retryledger.domain.time import Duration
from retryledger.domain.urls import normalise

LOCATION = "location"

Hook = str | Callable[..., Any]

if TYPE_CHECKING:  # a list or a set may be given, and is kept as a tuple
    Names = Collection[str]
else:
    Names = tuple[str, ...]


class Kind(Settings):
    """See docs/reference/kinds.md. Hooks are callables, or "module:name" in TOML."""

    endpoint: str | None = Field(default=None, repr=False)
    method: Annotated[str, StringConstraints(pattern=TOKEN, to_upper=True)] | None = None
    headers: Mapping[str, str] = Field(default={}, repr=False)
    auth: Any = Field(default=None, repr=False)
    """An httpx.Auth, a (user, password) pair, or a function of the job that gives one."""
    sign: str | Sequence[str] | Callable[[Job], Any] | None = Field(default=None, repr=False)
    """A Standard Webhooks secret, several during a rotation, or a function that gives them."""
    body: str | Mapping[str, JsonValue] | None = Field(default=None, repr=False)
    """Text is sent as it is, and a table as JSON."""
    form: Mapping[str, str] | None = Field(default=None, repr=False)

    policy: InstanceOf[Policy] | str | Mapping[str, Any] | None = None
    """A policy, a preset's name, or settings to lay over the configuration's policy."""
    every: Duration | Literal[False] | None = None
    cron: str | Literal[False] | None = None
    timezone: str | None = None
    url_budget: OptionalCount = None
    """The most submissions for one URL in any 24 hours, by all of the kind's jobs together."""

    once: bool = False
    """Every call without a key is its own job, and a key that exists is left alone."""
    coalesce: bool = False
    drop_query: bool = False
    drop_params: Names = ()
    fold_slash: bool = False

    follow_redirects: bool = False
    redirect_is_success: bool = False
    conditional: bool = False
    max_reply_bytes: int = Field(default=10 * 2**20, ge=0)
    check_blocked: bool = False
    parse: Hook | None = None
    classify: Hook | None = None
    poll: str | None = Field(default=None, repr=False)
    classify_poll: Hook | None = None

    handlers: Sequence[Hook | Mapping[str, Any]] = ()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.once and self.coalesce:
            raise ValueError(
                "`once` keeps every request apart and `coalesce` merges them; give one"
            )
        if self.body is not None and self.form is not None:
            raise ValueError("give `body` or `form`, not both")
        if self.every and self.cron:
            raise ValueError("give `every` or `cron`, not both")
        if self.poll not in (None, LOCATION) and not self.classify:
            raise ValueError("a `poll` URL needs `classify` to say when a job was accepted")
        if self.classify_poll and not self.poll:
            raise ValueError("`classify_poll` needs `poll` to say where to ask")
        if self.conditional and (self.method not in (None, "GET") or self.template is not None):
            raise ValueError("`conditional` is for GET requests, which have no body")
        self._check_templates()
        return self

    def _check_templates(self) -> None:
        for name, url in (("endpoint", self.endpoint), ("poll", self.poll)):
            if url is None or (name, url) == ("poll", LOCATION):
                continue
            start = re.match(r"(?i)https?://[^/?#]+|\$\{\w+\}", url)
            if not start or placeholders.fields(start[0]):
                raise ValueError(f"{name} must begin with http:// or https:// and a fixed host")
        for name, value in self.headers.items():
            check_header(name, value)
        if len({name.lower() for name in self.headers}) < len(self.headers):
            raise ValueError("a header is given twice; join its values with a comma")
        if placeholders.fields(self.headers) - {"url"}:
            raise ValueError("a header may hold {url} and ${ENV_NAME}, but no other placeholder")
        if "ticket" in placeholders.fields([self.endpoint, self.template]):
            raise ValueError("{ticket} belongs in `poll`, since a submission has no ticket yet")

    @property
    def template(self) -> object:
        """The body that the kind itself defines, if it does."""
        return self.form if self.body is None else self.body

    def filled_headers(self, values: Mapping[str, str]) -> dict[str, str]:
        headers = {}
        for name, template in self.headers.items():
            headers[name.lower()] = value = placeholders.fill(template, values).strip()
            check_header(name, value)
        return headers

    def method_for(self, payload: Payload) -> str:
        has_body = payload.body is not None or self.template is not None
        return payload.method or self.method or usual_method(has_body)

    def subject(self, url: str) -> str:
        """The URL that identifies the job and that audits count by."""
        return normalise(
            url,
            drop_query=self.drop_query,
            drop_params=self.drop_params,
            fold_slash=self.fold_slash,
        )

"""Running completion handlers."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from retryledger import handlers
from retryledger.adapters.config import placeholders
from retryledger.adapters.config.hooks import call, described, load_hook
from retryledger.adapters.config.kinds import Hook
from retryledger.adapters.config.settings import Config
from retryledger.adapters.http.redaction import of_job, scrubbed
from retryledger.adapters.payloads import Payload, load_result
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.errors import InvalidInput
from retryledger.domain.events import Failed, Succeeded
from retryledger.domain.handler_run import HandlerResult, HandlerRun
from retryledger.domain.masking import without_quotes
from retryledger.domain.text import plural
from retryledger.domain.time import spoken
from retryledger.handlers import Completion, Effects, Fatal, Handler, Skip

_READY_MADE: dict[str, Callable[..., Handler]] = {
    "follow_up": handlers.follow_up,
    "publish": handlers.publish,
    "retention": handlers.retention,
}


class Started(NamedTuple):
    run: HandlerRun
    completion: Completion


class Handled(NamedTuple):
    run: HandlerRun
    verdict: HandlerResult
    effects: Effects


def load_handlers(config: Config) -> dict[str, dict[str, Handler]]:
    """Each kind's handlers, by the names that their runs are stored under."""
    loaded: dict[str, dict[str, Handler]] = {}
    for kind, settings in config.kinds.items():
        named = loaded[kind] = {}
        for given in settings.handlers:
            try:
                handler = _load(given, config)
            except (InvalidInput, TypeError) as error:
                raise InvalidInput(f"kinds.{kind}.handlers: {error}") from None
            name = base = getattr(handler, "__name__", type(handler).__name__)
            while name in named:
                name = f"{base} {sum(known.startswith(base) for known in named) + 1}"
            named[name] = handler
    return loaded


def _load(given: Hook | Mapping[str, Any], config: Config) -> Handler:
    if not isinstance(given, Mapping):
        return load_hook(given, config.code_dir)
    options = placeholders.fill(given, {})
    make = _READY_MADE.get(str(options.pop("use", None)))
    if make is None:
        raise InvalidInput(f"`use` must be one of {', '.join(_READY_MADE)}")
    if "find" in options:
        options["find"] = load_hook(options["find"], config.code_dir)
    return make(**options)


def completion_for(transaction: Transaction, config: Config, run: HandlerRun) -> Completion:
    origin = run.origin
    job = transaction.job(origin.job_id)
    transaction.flush()
    (ending,) = transaction.events(
        origin.job_id, after=origin.job_version - 1, upto=origin.job_version
    )
    assert job
    assert isinstance(ending, Succeeded | Failed)
    sent, result = (transaction.blob(job.id, ref) for ref in (origin.payload, origin.result))
    payload = None if sent is None else Payload.load(sent)
    secrets = tuple(of_job(payload)) if payload else ()
    return Completion(
        id=run.id,
        job=job,
        url=payload.url if payload else None,
        at=ending.at,
        reply=ending.reply,
        result=None if result is None else load_result(result),
        attempt=run.attempts,
        _effects=Effects(config, origin.depth, frozenset(run.done), secrets),
    )


async def handle(started: Started, handler: Handler | None, secrets: tuple[str, ...]) -> Handled:
    run, completion = started
    effects = completion._effects
    timeout = effects.config.policy_for(run.origin.kind).handler_timeout
    try:
        if handler is None:  # perhaps another worker has it, part way through a deployment
            raise LookupError("this worker has no such handler")
        async with asyncio.timeout(timeout) as deadline:
            verdict = _verdict(await call(handler, completion), effects)
    except Skip as skip:
        verdict = HandlerResult("skipped", str(skip))
    except (Fatal, InvalidInput) as error:
        verdict = HandlerResult("failed", str(error), final=True)
    except Exception as error:
        late = handler is not None and deadline.expired()
        verdict = HandlerResult(
            "failed", f"no end within {spoken(timeout)}" if late else described(error)
        )
    secrets += effects.secrets

    def storable(text: str) -> str:
        """Events are never erased, so they hold no secret and no words of the reply."""
        quoted = completion.result.text if text and completion.result else ""
        return without_quotes(scrubbed(text, secrets), quoted)

    skipped = tuple(
        item.model_copy(update={name: storable(text) for name, text in item})
        for item in effects.skipped
    )
    reason = storable(verdict.reason)
    verdict = HandlerResult(verdict.status, reason, verdict.final, tuple(effects.done), skipped)
    return Handled(run, verdict, effects)


def _verdict(returned: object, effects: Effects) -> HandlerResult:
    if effects.unfinished:
        count = plural(len(effects.unfinished), "item")
        return HandlerResult("failed", f"{count} unfinished, first {effects.unfinished[0]}")
    if isinstance(returned, str) and returned in ("skipped", "failed"):
        return HandlerResult("skipped" if returned == "skipped" else "failed")
    return HandlerResult("applied")

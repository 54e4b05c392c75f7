"""aiohttp: the innermost middleware, which also sees the session's own silent resend."""

import asyncio
from typing import Any

from retryledger.adapters.clients import bodies, replies
from retryledger.adapters.clients.checkpoint import Checkpoint, Outgoing


def install(session: Any, checkpoint: Checkpoint) -> None:
    guard = _Middleware(checkpoint)
    own = [each for each in session._middlewares or () if not isinstance(each, _Middleware)]
    session._middlewares = (*own, guard)

    def request(*args: Any, **options: Any) -> Any:
        # A request's own middlewares replace the session's.
        if options.get("middlewares") is not None:
            options["middlewares"] = (*options["middlewares"], guard)
        return type(session)._request(session, *args, **options)

    vars(session)["_request"] = request


def _body(payload: Any) -> bytes | None:
    if not hasattr(payload, "boundary"):
        return bodies.of_value(getattr(payload, "_value", payload))
    named = ((part.headers.get("Content-Disposition", ""), _body(part)) for part, *_ in payload)
    return bodies.of_parts(value for pair in named for value in pair)


class _Middleware:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    async def __call__(self, request: Any, send: Any) -> Any:
        body = _body(request.body)
        call = await self._checkpoint.enter_async(
            Outgoing(request.method, str(request.url), request.headers.items(), body, request)
        )
        try:
            response = await send(request)
        except BaseException as error:
            # While it connects, the session's own time limit arrives as a cancellation.
            timer = getattr(request, "_timer", None)
            expired = isinstance(error, asyncio.CancelledError) and getattr(
                timer, "_cancelled", None
            )
            reply = replies.of_error(TimeoutError() if expired else error)
            await self._checkpoint.leave_async(call, reply)
            raise
        reply = replies.of_response(response.status, response.headers, request.headers)
        try:
            await self._checkpoint.leave_async(call, reply)
        except BaseException:  # cancelled, and nobody else has the response to close
            response.close()
            raise
        return response

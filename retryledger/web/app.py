"""The routes. An endpoint that is a plain function is run off the event loop by Starlette."""

import threading
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any
from urllib.parse import urlencode

from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route

from retryledger.adapters.html.environment import render
from retryledger.adapters.logger import log
from retryledger.domain.errors import InvalidInput, NotFound, StoreError
from retryledger.metrics import StoreCollector
from retryledger.services.context import AnyLedger, context_of
from retryledger.services.lookup import is_id
from retryledger.web import access, actions, job_pages, overviews, plans
from retryledger.web.readings import BackgroundReading, Slow
from retryledger.web.time_range import PRESETS, TimeRange, around
from retryledger.web.visit import Query, Values, Visit

View = Callable[..., Values | Response]
"""Takes a Visit and the path's parameters. Its values name their `template`."""

_VIEWS: dict[str, View] = {
    "/": overviews.front,
    "/hosts": partial(overviews.standing, subject="host"),
    "/kinds": partial(overviews.standing, subject="kind"),
    "/jobs": job_pages.job_list,
    "/jobs/{id}": job_pages.job,
    "/urls": overviews.urls,
    "/loops": overviews.loops,
    "/circuits": overviews.circuits,
}
_PATIENCE = 2.0  # someone is waiting, and would rather be told
_READINGS_KEPT, _READINGS_AT_ONCE = 24, 3


def application(ledger: AnyLedger, *, allow_actions: bool, show_replies: bool) -> Starlette:
    site = _Site(ledger, allow_actions, show_replies)
    routes = [Route(path, partial(site.page, view)) for path, view in _VIEWS.items()]
    routes.append(Route("/metrics", site.metrics))
    if allow_actions:
        routes.append(Route("/actions/{action}", site.confirm))
        routes.append(Route("/actions/{action}", site.act, methods=["POST"]))
    errors = (InvalidInput, NotFound, HTTPException, StoreError)
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, site.error))
    app.router.redirect_slashes = False  # it would build an address that a proxy may not have
    return app


class _Site:
    def __init__(self, ledger: AnyLedger, allow_actions: bool, show_replies: bool) -> None:
        self._ledger = ledger
        self._allow_actions = allow_actions
        self._show_replies = show_replies
        self._watch = lru_cache(_READINGS_KEPT)(
            lambda slow: BackgroundReading(partial(self._take, slow))
        )
        self._room = threading.Semaphore(_READINGS_AT_ONCE)
        self._one_at_a_time = threading.Lock()

    def page(self, view: View, request: Request, **more: Any) -> Response:
        """A view reads one snapshot. For each Slow value the page gets the latest that is ready."""
        context, query = context_of(self._ledger), Query(request.query_params)
        visit = partial(Visit, config=context.config, query=query, show_replies=self._show_replies)
        values, now = context.store.read(
            lambda t: (view(visit(t), **request.path_params), t.now), _PATIENCE
        )
        if isinstance(values, Response):
            return values
        for name, slow in list(values.items()):
            if isinstance(slow, Slow):
                values[name], under_way = self._watch(slow).look()
                values["reading"] = values.get("reading") or under_way
        return HTMLResponse(self._render(request, **values, **more, now=now, query=query))

    def confirm(self, request: Request) -> Response:
        token = access.token_for(request)
        response = self.page(plans.confirmation, request, csrf=token)
        access.remember(request, response, token)
        return response

    async def act(self, request: Request) -> Response:
        action = actions.action_named(request.path_params["action"])
        form, by = await access.own_form(request), access.operator(request)

        def carry_out() -> actions.Done:
            with self._one_at_a_time:  # so that a second click finds what the first one did
                return actions.carry_out(context_of(self._ledger), action, form, by)

        done = await run_in_threadpool(carry_out)
        log("info", "dashboard", action, decision="applied", reason=f"by {by}", jobs=done.changed)
        given = dict(request.query_params)
        id = given.pop("job", "")
        path, kept = (f"/{id}", {}) if is_id(id) else ("", given)
        return RedirectResponse(f"../jobs{path}?{urlencode(kept | {'done': str(done)})}", 303)

    def metrics(self, request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        body = encode(StoreCollector(self._ledger, forgiving=False))
        return Response(body, headers={"Content-Type": content_type})

    def error(self, request: Request, error: Exception) -> Response:
        status, text, headers = 404 if isinstance(error, NotFound) else 400, f"{error}.", None
        if isinstance(error, HTTPException):
            status, headers = error.status_code, error.headers
            text = "There is no page at this address." if status == 404 else error.detail
        elif isinstance(error, StoreError):
            # The cause names the database's host and user, so it goes to the log alone.
            log("warning", "dashboard", "read", decision="unavailable", reason=str(error))
            status, text, headers = 503, "The store is unavailable.", {"Retry-After": "5"}
            if "text/html" not in request.headers.get("accept", ""):
                return PlainTextResponse(f"{text}\n", status, headers)
        page = self._render(request, "error", now=None, status=status, text=text)
        return HTMLResponse(page, status, headers)

    def _take(self, slow: Slow) -> Any:
        with self._room:
            store = context_of(self._ledger).store
            return store.read(lambda t: slow.read(t, *slow.arguments), _PATIENCE)

    def _render(self, request: Request, template: str, **values: object) -> str:
        # Links are relative, so they hold under any prefix, whether or not a proxy tells us of it.
        path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
        usual = {
            "section": path.removeprefix("/"),
            "root": "../" * (path.count("/") - 1) or "./",
            "span": TimeRange(),
            "reading": False,
            "done": actions.Done.parse(request.query_params.get("done", "")),
            "allow_actions": self._allow_actions,
            "show_replies": self._show_replies,
            "around": around,
            "PRESETS": PRESETS,
            "NO_HOST": overviews.NO_HOST,
        }
        return render(f"{template}.html", **usual | values)

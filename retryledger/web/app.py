"""The routes. An endpoint that is a plain function is run off the event loop by Starlette."""

import threading
from collections.abc import Callable
from functools import partial
from typing import TypeVar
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
from retryledger.adapters.store.queries import dashboard
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.errors import InvalidInput, NotFound, StoreError
from retryledger.domain.text import printable
from retryledger.domain.time import from_micros
from retryledger.metrics import _StoreCollector
from retryledger.projections.health import Subject
from retryledger.services.context import AnyLedger, context_of
from retryledger.services.lookup import is_id
from retryledger.web import access, actions, diagnoses, health, job_pages, overviews
from retryledger.web.readings import Readings
from retryledger.web.visit import PRESETS, Query, TimeRange, Values, Visit, around

T = TypeVar("T")

_PATIENCE = 2.0  # someone is waiting, and would rather be told
_A_PAGE_OF_PLOTS = 10
_NO_HOST = "-"  # stands in an address for the empty host of a log that has only paths


def application(ledger: AnyLedger, *, allow_actions: bool, show_replies: bool) -> Starlette:
    pages = _Pages(ledger, allow_actions, show_replies)
    routes = [
        Route("/", pages.front),
        Route("/hosts", partial(pages.health, subject="host")),
        Route("/kinds", partial(pages.health, subject="kind")),
        Route("/jobs", pages.jobs),
        Route("/jobs/{id}", pages.job),
        Route("/urls", pages.urls),
        Route("/loops", pages.loops),
        Route("/circuits", pages.circuits),
        Route("/metrics", pages.metrics),
    ]
    if allow_actions:
        routes += [
            Route("/actions/{action}", pages.confirm),
            Route("/actions/{action}", pages.act, methods=["POST"]),
        ]
    errors = (InvalidInput, NotFound, HTTPException, StoreError)
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, pages.error))
    app.router.redirect_slashes = False  # it would build an address that a proxy may not have
    return app


class _Pages:
    def __init__(self, ledger: AnyLedger, allow_actions: bool, show_replies: bool) -> None:
        self._given = ledger
        self._allow_actions = allow_actions
        self._show_replies = show_replies
        self._readings = Readings()
        self._one_at_a_time = threading.Lock()

    def front(self, request: Request) -> Response:
        values = self._view(request, overviews.front)
        span, imported = values["span"], values["totals"].imported
        traffic = self._slow(values, health.read_traffic, span, "host", None)
        diagnosis = self._slow(values, diagnoses.of_range, span)
        logs = self._slow(values, _logs) if imported else []
        return self._page(request, "front", values, traffic=traffic, diagnosis=diagnosis, logs=logs)

    def health(self, request: Request, subject: Subject) -> Response:
        values = self._view(request, overviews.period)
        query = values["query"]
        name = query.text(subject, printable)
        name = "" if (subject, name) == ("host", _NO_HOST) else name
        traffic = self._slow(values, health.read_traffic, values["span"], subject, name)
        view = partial(health.standings, subject=subject, name=name, traffic=traffic)
        values |= self._view(request, view, query)
        template = "healths" if name is None else "health"
        return self._page(
            request, template, values, section=f"{subject}s", subject=subject, traffic=traffic
        )

    def jobs(self, request: Request) -> Response:
        values = self._view(request, job_pages.job_list)
        found = [*values["jobs"].rows, *values["observed"].rows]
        if len(found) == 1 and list(request.query_params) == ["url"]:
            return RedirectResponse(f"jobs/{found[0].id}", 302)
        return self._page(request, "jobs", values)

    def job(self, request: Request) -> Response:
        values = self._view(request, partial(job_pages.job, id=request.path_params["id"]))
        diagnosis = self._slow(values, diagnoses.of_job, values["job"].id)
        return self._page(request, "job", values, diagnosis=diagnosis)

    def urls(self, request: Request) -> Response:
        return self._page(request, "urls", self._view(request, overviews.urls))

    def circuits(self, request: Request) -> Response:
        return self._page(request, "circuits", self._view(request, overviews.circuits))

    def loops(self, request: Request) -> Response:
        values = self._view(request, overviews.period)
        found, paged = (
            self._slow(values, diagnoses.of_range, values["span"]),
            values["query"].page_of,
        )
        return self._page(
            request,
            "loops",
            values,
            diagnosis=found,
            loops=paged("page", found.loops if found else [], _A_PAGE_OF_PLOTS),
            storms=paged("storms", found.storms if found else [], _A_PAGE_OF_PLOTS),
            set_aside=paged("aside", found.set_aside if found else []),
        )

    def confirm(self, request: Request) -> Response:
        view = partial(actions.confirmation, action=request.path_params["action"])
        token = access.token_for(request)
        response = self._page(request, "confirm", self._view(request, view), csrf=token)
        access.remember(request, response, token)
        return response

    async def act(self, request: Request) -> Response:
        action = actions.action_named(request.path_params["action"])
        form, by = await access.own_form(request), access.operator(request)

        def carry_out() -> actions.Done:
            with self._one_at_a_time:  # so that a second click finds what the first one did
                return actions.carry_out(context_of(self._given), action, form, by)

        done = await run_in_threadpool(carry_out)
        log("info", "dashboard", action, decision="applied", reason=f"by {by}", jobs=done.changed)
        given = dict(request.query_params)
        id = given.pop("job", "")
        path, kept = (f"/{id}", {}) if is_id(id) else ("", given)
        return RedirectResponse(f"../jobs{path}?{urlencode(kept | {'done': str(done)})}", 303)

    def metrics(self, request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        body = encode(_StoreCollector(self._given, forgiving=False))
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
        page = self._page(request, "error", {"now": None}, status=status, text=text)
        return HTMLResponse(page.body, status, headers)

    def _view(
        self, request: Request, view: Callable[[Visit], Values], query: Query | None = None
    ) -> Values:
        config, asked = context_of(self._given).config, query or Query(request.query_params)
        return self._read(
            lambda t: (
                view(Visit(t, config, asked, self._show_replies)) | {"now": t.now, "query": asked}
            )
        )

    def _slow(self, values: Values, read: Callable[..., T], *arguments: object) -> T | None:
        """The latest such reading, if any is ready. While one is under way, the page reloads."""
        found, reading = self._readings.look(
            (read, *arguments), lambda: self._read(lambda t: [read(t, *arguments)])
        )
        values["reading"] = values.get("reading") or reading
        return found[0] if found else None

    def _read(self, work: Callable[[Transaction], T]) -> T:
        return context_of(self._given).store.read(work, _PATIENCE)

    def _page(self, request: Request, name: str, values: Values, **more: object) -> Response:
        # Links are relative, so they hold under any prefix, whether or not a proxy tells us of it.
        path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
        usual = {
            "section": name,
            "root": "../" * (path.count("/") - 1) or "./",
            "span": TimeRange(),
            "reading": False,
            "done": actions.Done.parse(request.query_params.get("done", "")),
            "allow_actions": self._allow_actions,
            "show_replies": self._show_replies,
            "from_micros": from_micros,
            "around": around,
            "PRESETS": PRESETS,
            "NO_HOST": _NO_HOST,
        }
        return HTMLResponse(render(f"{name}.html", **usual | values | more))


def _logs(transaction: Transaction) -> list[dashboard.Log]:
    return dashboard.logs(transaction.session)

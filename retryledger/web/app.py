"""The routes. Every endpoint is a plain function, which Starlette runs off the event loop."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route

from retryledger.adapters.html.environment import render
from retryledger.adapters.logger import log
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.errors import InvalidInput, NotFound, StoreError
from retryledger.domain.time import from_micros
from retryledger.metrics import _StoreCollector
from retryledger.services.context import AnyLedger, context_of
from retryledger.services.html_report import timeline_of
from retryledger.web import loop_cache, views
from retryledger.web.pagination import Query
from retryledger.web.views import Values

if TYPE_CHECKING:
    pass

T = TypeVar("T")

_PATIENCE = 2.0  # someone is waiting, and would rather be told
_LOOPS_A_PAGE = 10


def application(ledger: AnyLedger) -> Starlette:
    pages = _Pages(ledger)
    app = Starlette(
        routes=[
            Route("/", pages.front),
            Route("/jobs", pages.jobs),
            Route("/jobs/{id}", pages.job),
            Route("/urls", pages.urls),
            Route("/loops", pages.loops),
            Route("/circuits", pages.circuits),
            Route("/metrics", pages.metrics),
        ],
        exception_handlers={InvalidInput: _refused, NotFound: _refused, StoreError: _unavailable},
    )
    app.router.redirect_slashes = False  # it would build an address that a proxy may not have
    return app


class _Pages:
    def __init__(self, ledger: AnyLedger) -> None:
        self._given = ledger
        self._today = loop_cache.Watch(partial(self._read, loop_cache.today))
        self._last_active = loop_cache.Watch(partial(self._read, loop_cache.last_active_day))

    def front(self, request: Request) -> Response:
        values = self._view(request, views.front)
        day, reading = self._today.look()
        return _page("front", values, day=day, reading=reading)

    def jobs(self, request: Request) -> Response:
        values = self._view(request, views.jobs)
        found = [*values["jobs"].rows, *values["imported"].rows]
        if len(found) == 1 and list(request.query_params) == ["url"]:
            return RedirectResponse(f"jobs/{found[0].id}", 302)
        return _page("jobs", values)

    def job(self, request: Request) -> Response:
        values = self._view(request, partial(views.job, id=request.path_params["id"]))
        return _page("job", values, root="../")

    def urls(self, request: Request) -> Response:
        return _page("urls", self._view(request, views.urls))

    def circuits(self, request: Request) -> Response:
        return _page("circuits", self._view(request, views.circuits))

    def loops(self, request: Request) -> Response:
        values = self._view(request, views.latest)
        past = values["query"].text("day", lambda day: day if day == "last" else "")
        day, reading = (self._last_active if past else self._today).look()
        found = day.loops if day else []
        page = values["query"].page("page", lambda n, skip: found[skip : skip + n], _LOOPS_A_PAGE)
        return _page(
            "loops",
            values,
            day=day,
            reading=reading,
            past=past,
            loops=page,
            timeline_of=timeline_of,
        )

    def metrics(self, request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        body = encode(_StoreCollector(self._given, forgiving=False))
        return Response(body, headers={"Content-Type": content_type})

    def _view(self, request: Request, view: Callable[..., Values]) -> Values:
        config, query = context_of(self._given).config, Query(request.query_params)
        return self._read(lambda t: view(t, config, query) | {"now": t.now, "query": query})

    def _read(self, work: Callable[[Transaction], T]) -> T:
        return context_of(self._given).store.read(work, _PATIENCE)


def _page(name: str, values: Values, **more: object) -> Response:
    # Links are relative, so they hold under any prefix, whether or not a proxy tells us of it.
    usual = {"section": name, "root": "./", "q": None, "reading": False, "from_micros": from_micros}
    return HTMLResponse(render(f"{name}.html", **usual | values | more))


def _refused(request: Request, error: Exception) -> Response:
    return PlainTextResponse(f"{error}\n", 404 if isinstance(error, NotFound) else 400)


def _unavailable(request: Request, error: Exception) -> Response:
    # The cause names the database's host and user, so it goes to the log alone.
    log("warning", "dashboard", "read", decision="unavailable", reason=str(error))
    return PlainTextResponse("The store is unavailable.\n", 503, {"Retry-After": "5"})

"""Webhooks for a FastAPI service: `uvicorn fastapi_service:app`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import Body, FastAPI, HTTPException

from retryledger import AsyncLedger, Config, InvalidInput, NotFound, Worker


def create_app(*, public_only: bool = True) -> FastAPI:
    # Customers choose the URLs, so they must not be able to reach our own network.
    ledger = AsyncLedger(config=Config(policy="delivery", public_only=public_only))
    worker = Worker(ledger)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with ledger, worker:
            yield

    app = FastAPI(lifespan=lifespan)

    @app.get("/health")
    async def health() -> dict[str, str]:
        found = worker.health()
        if not found.healthy:
            raise HTTPException(503, f"the worker is {found.state}")
        return {"worker": found.state}

    @app.post("/webhooks", status_code=202)
    async def deliver(url: Annotated[str, Body()], event: dict[str, Any]) -> dict[str, Any]:
        try:
            receipt = await ledger.enqueue(url, json=event, if_new=True)
        except InvalidInput as error:
            raise HTTPException(422, str(error)) from None
        return {"id": receipt.job.id, "status": receipt.status, "run_at": receipt.run_at}

    @app.get("/webhooks/{id}")
    async def progress(id: str) -> dict[str, Any]:
        try:
            history = await ledger.history(id, limit=1)
        except NotFound:
            raise HTTPException(404) from None
        return {"state": history.state, "explanation": history.explanation}

    return app


app = create_app()

"""A client like the one in the bundled incident. docs/tutorials/incident.md fixes it."""

import httpx
from retry_settings import retry_policy


@retry_policy
def optimize(api: str, page: str = "https://shop.example/") -> None:
    httpx.post(f"{api}v1/optimize", params={"url": page}, timeout=30).raise_for_status()

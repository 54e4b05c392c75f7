"""A kind's `auth`, and its `sign`, which follows the Standard Webhooks specification."""

import base64
import hmac
import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from retryledger.adapters.config import placeholders
from retryledger.adapters.config.hooks import call, load_hook
from retryledger.adapters.http import redaction
from retryledger.domain.errors import InvalidInput
from retryledger.domain.job import Job


class Login:
    def __init__(self, auth: Any, code_dir: Path | None) -> None:
        self._auth = load_hook(auth, code_dir) if isinstance(auth, str) else auth
        self._by_job = callable(self._auth) and not _takes_request(self._auth)
        if not (callable(self._auth) or _is_fixed(self._auth)):
            raise InvalidInput(
                "`auth` must be an httpx.Auth, a (user, password) pair or a function of the job"
            )

    async def of(self, job: Job | None) -> Any:
        """What httpx takes as `auth`. It is asked for at each request, so a token is never old."""
        if not self._by_job:
            return self._auth
        found = await call(self._auth, job)
        if isinstance(found, str) and found.strip():
            if not (found.isascii() and found.strip().isprintable()):
                raise InvalidInput("the token must be printable ASCII on one line")
            return _authorizing(found.strip())
        if not (callable(found) or _is_fixed(found)):
            raise InvalidInput("it must give an httpx.Auth, a (user, password) pair or a token")
        return found


def _is_fixed(auth: object) -> bool:
    import httpx

    return isinstance(auth, httpx.Auth) or (isinstance(auth, tuple) and len(auth) == 2)


def _takes_request(function: Callable[..., Any]) -> bool:
    """httpx's own sort of auth function, which changes the request that it is given."""
    with suppress(ValueError):  # one that is built in has no signature
        return _is_fixed(function) or "request" in inspect.signature(function).parameters
    return False


def _authorizing(token: str) -> Callable[[Any], Any]:
    def authorize(request: Any) -> Any:
        request.headers["authorization"] = token if " " in token else f"Bearer {token}"
        return request

    return authorize


class Signer:
    def __init__(self, sign: str | Sequence[str] | Callable[..., Any], code_dir: Path | None):
        self.secrets: list[str] = []
        """Those that are the same for every job."""
        self._find: Callable[..., Any] | None = None
        if callable(sign) or (isinstance(sign, str) and ":" in sign):  # base64 has no colon
            self._find = load_hook(sign, code_dir)
        else:
            self.secrets = _listed(placeholders.fill(sign, {}))
        self._keys = [_key(secret) for secret in self.secrets]

    async def keys(self, job: Job | None) -> list[bytes]:
        """Asked for at each attempt, so that a retry is signed with the secrets of its own time."""
        if self._find is None:
            return self._keys
        secrets = _listed(await call(self._find, job))
        redaction.learn(secrets)
        return [_key(secret) for secret in secrets]


def signature_headers(keys: Sequence[bytes], id: str, at: datetime, body: bytes) -> dict[str, str]:
    if "." in id:  # the signed text could then be split in more than one way
        raise InvalidInput("a webhook-id header must not hold a full stop")
    timestamp = str(int(at.timestamp()))
    signed = f"{id}.{timestamp}.".encode() + body
    signatures = (base64.b64encode(hmac.digest(key, signed, "sha256")).decode() for key in keys)
    return {
        "webhook-id": id,
        "webhook-timestamp": timestamp,
        "webhook-signature": " ".join(f"v1,{signature}" for signature in signatures),
    }


def _listed(given: object) -> list[str]:
    """An empty place in a list is skipped, as for an endpoint that has no earlier secret."""
    parts = given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(part, str | None) for part in parts):
        raise InvalidInput("`sign` must give a secret as text, or a list of them")
    secrets = [secret for part in parts if isinstance(part, str) for secret in part.split()]
    if not secrets:
        raise InvalidInput("`sign` gave no secret")
    return secrets


def _key(secret: str) -> bytes:
    text = secret.removeprefix("whsec_").rstrip("=")
    try:
        key = base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        key = b""
    if not key:
        raise InvalidInput("a secret for `sign` must be whsec_ followed by base64")
    return key

"""A kind made ready to send. Whatever is wrong with it shows here, before any claim."""

import httpx

from retryledger.adapters.config import placeholders
from retryledger.adapters.config.kinds import LOCATION, Kind
from retryledger.adapters.config.settings import Config
from retryledger.adapters.http import redaction, request_builder
from retryledger.adapters.http.address_guard import Guard
from retryledger.adapters.http.classifier import Judge
from retryledger.adapters.http.signing import Signer
from retryledger.adapters.payloads import Payload
from retryledger.domain.errors import InvalidInput
from retryledger.domain.urls import host_of


class Route:
    def __init__(self, config: Config, name: str | None, guard: Guard) -> None:
        self.kind = kind = Kind() if name is None else config.kind(name)
        self.policy = config.policy_for(name)
        self.judge = Judge(kind, self.policy, config.code_dir)
        self.signer = None if kind.sign is None else Signer(kind.sign, config.code_dir)
        used = placeholders.variables([kind.endpoint, kind.poll, kind.headers, kind.template])
        self.secrets = (
            *(placeholders.environment(variable) for variable in sorted(used)),
            *redaction.credentials_in(kind.headers),
            *(self.signer.secrets if self.signer else ()),
        )
        if not (
            kind.auth is None or isinstance(kind.auth, httpx.Auth | tuple) or callable(kind.auth)
        ):
            raise InvalidInput(
                "`auth` must be an httpx.Auth, a function or a (user, password) pair"
            )
        probe = Payload("https://probe.example/")
        url = request_builder.submission(kind, probe, "probe").url
        self.host = host_of(str(url), with_default_port=True) if kind.endpoint else None
        """Where every request of the kind goes, unless each goes to its own URL."""
        if kind.poll not in (None, LOCATION):
            guard.check(request_builder.poll(kind, probe, "probe").url.host)
        guard.check(url.host)

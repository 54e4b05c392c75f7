"""A kind made ready to send. Whatever is wrong with it shows here, before any claim."""

from retryledger.adapters.config import placeholders
from retryledger.adapters.config.addresses import host_in
from retryledger.adapters.config.hooks import load_hook
from retryledger.adapters.config.kinds import LOCATION, Kind
from retryledger.adapters.config.settings import Config
from retryledger.adapters.http import redaction
from retryledger.adapters.http.content import parser
from retryledger.adapters.http.credentials import Login, Signer
from retryledger.domain.replies import Asked
from retryledger.domain.urls import host_of, normalise

_PROBE = {"url": "probe", "body": "probe", "ticket": "probe"}


class PreparedKind:
    def __init__(self, config: Config, name: str | None) -> None:
        self.kind = kind = Kind() if name is None else config.kind(name)
        self.policy = config.policy_for(name)
        self.addresses = config.addresses(name)
        self.parse = None if kind.parse is None else parser(kind.parse, config.code_dir)
        self.classify, self.classify_poll = (
            None if hook is None else load_hook(hook, config.code_dir)
            for hook in (kind.classify, kind.classify_poll or kind.classify)
        )
        self.signer = None if kind.sign is None else Signer(kind.sign, config.code_dir)
        self.login = None if kind.auth is None else Login(kind.auth, config.code_dir)
        used = placeholders.variables([kind.endpoint, kind.poll, kind.headers, kind.template])
        self.secrets = (
            *(placeholders.environment(variable) for variable in sorted(used)),
            *redaction.credentials_in(kind.headers),
            *(self.signer.secrets if self.signer else ()),
        )
        kind.filled_headers(_PROBE)
        self.host = kind.endpoint and self._host(kind.endpoint)
        """Where every request of the kind goes, unless each goes to its own URL."""
        if kind.poll and kind.poll != LOCATION:
            self._host(kind.poll)

    def _host(self, template: str) -> str:
        url = placeholders.fill(template, _PROBE)
        self.addresses.check(host_in(url))
        return host_of(normalise(url), with_default_port=True)

    def asked(self, method: str, *, polling: bool) -> Asked:
        kind = self.kind
        return Asked(
            method, polling, kind.poll == LOCATION, kind.follow_redirects, kind.redirect_is_success
        )

"""The policies that come ready, as changes to the defaults."""

from typing import Any


def _row(max_attempts: int, delay: str, circuit: str) -> dict[str, Any]:
    return {"max_attempts": max_attempts, "delay": delay, "circuit": circuit}


_RAPIDLOAD: dict[str, Any] = {
    "jitter": 0,
    "retry_statuses": (),
    "free_resends": 0,
    "server_hints": False,
    "retry_after_statuses": (429,),
    "retry_after_growth": None,
    "deferral_limit": None,
    "budget": None,
}
_ALWAYS_RETRY = _RAPIDLOAD | {
    "multiplier": 1,
    "permanent": (),
    "gone_statuses": (),
    "retry_after_statuses": (),
}

PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "delivery": {"max_attempts": 17, "max_delay": "8h"},
    # The schedule and the rules for replies are those of the Standard Webhooks specification.
    "webhook": {
        "max_attempts": 10,
        "delays": ("5s", "5m", "30m", "2h", "5h", "10h", "14h", "20h", "24h"),
        "permanent": (),
        "only_2xx": True,
        "public_only": True,  # customers choose the URLs
        "request_timeout": "20s",
        "claim_timeout": "2m",
    },
    # A held request waits a tenth of the time for which it has been failing.
    "guard": {
        "guarded": True,
        "max_attempts": None,
        "free_tries": 8,
        "base_delay": 1,
        "multiplier": 1.1,
        "jitter": 0,
        "max_delay": "5m",
        "permanent": (),
        "gone_statuses": (),
        "free_resends": 0,
        "claim_timeout": "2m",
        "budget": None,
    },
    "rapidload": _RAPIDLOAD,
    "rapidload-legacy": {
        **_ALWAYS_RETRY,
        "max_attempts": None,
        "base_delay": 60,
        "change_interval": 0,
    },
    "source-monitor": {
        **_ALWAYS_RETRY,
        "base_delay": "10m",
        "circuit": "90m",
        "classes": {
            "timeout": _row(3, "2m", "60m"),
            "connection": _row(4, "5m", "60m"),
            "http_429": _row(3, "15m", "90m"),
            "http_4xx": _row(2, "45m", "120m"),
            "parsing": _row(2, "30m", "120m"),
            "unexpected": _row(2, "30m", "120m"),
            "blocked": _row(2, "60m", "240m"),
            "authentication": _row(2, "60m", "240m"),
        },
    },
}

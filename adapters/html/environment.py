"""The templates, and the one place where a value becomes text on a page."""

import re
import shlex
from base64 import b64encode
from datetime import datetime
from functools import cache
from hashlib import sha256
from importlib.resources import files

from jinja2 import Environment, FunctionLoader, StrictUndefined
from markupsafe import Markup

from retryledger.adapters.html.plots import plot
from retryledger.adapters.html.timeline import SHADES, shade
from retryledger.adapters.html.wording import cause, plainly, readable
from retryledger.domain.text import plural, printable
from retryledger.domain.time import from_micros, iso, spoken
from retryledger.projections.tables import url_key


def render(template: str, /, **values: object) -> str:
    return _environment().get_template(template).render(values)


@cache
def content_security_policy() -> str:
    """Our own style sheet and nothing else, so that even a fault in escaping could run nothing."""
    style = b64encode(sha256(_source("style.css").encode()).digest()).decode()
    return (
        f"default-src 'none'; style-src 'sha256-{style}'; img-src data:; "
        "base-uri 'none'; form-action 'self'"
    )


@cache
def _environment() -> Environment:
    made = Environment(
        loader=FunctionLoader(_source),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    made.filters |= {"plural": plural, "spoken": spoken, "shade": shade, "clip": _clip}
    made.filters |= {"percent": _percent, "words": _words, "quoted": shlex.quote}
    made.filters |= {"readable": readable, "cause": cause, "plainly": plainly, "url_key": url_key}
    made.tests |= {"job_id": re.compile("[0-9a-f]{32}").fullmatch}
    made.globals |= {"plot": plot, "SHADES": SHADES, "from_micros": from_micros}
    made.globals |= {"STYLE": Markup(_source("style.css")), "CSP": content_security_policy()}
    return made


def _source(name: str) -> str:
    return files("retryledger.adapters.html").joinpath("templates", name).read_text("utf-8")


def _shown(value: object) -> object:
    """Runs on everything that a template prints, before it is escaped."""
    if isinstance(value, Markup):
        return value
    if isinstance(value, datetime):
        text = iso(value, "seconds")
        return Markup('<time datetime="{}">{}</time>').format(text, text[:-1].replace("T", " "))
    if isinstance(value, int):
        return f"{value:,}"
    return "" if value is None else printable(str(value))


def _clip(text: str, limit: int = 240) -> str:
    """From the middle, since long URLs often differ only at the end."""
    text = printable(text)
    return text if len(text) <= limit else f"{text[: limit * 2 // 3]}…{text[-(limit // 3) :]}"


def _percent(share: float) -> str:
    """Never rounded to all or nothing, which would claim more than is so."""
    if 0 < share < 0.001:
        return "<0.1%"
    return ">99.9%" if 0.999 < share < 1 else f"{share:,.1%}"


def _words(name: str) -> str:
    return name.replace("_", " ")

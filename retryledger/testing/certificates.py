"""Puts off loading trusted certificates until a client really speaks TLS.

`httpx.get` loads the whole bundle on each call, even for plain HTTP. That takes twenty times as
long as the request, and would make a day of retries take more than a minute.
"""

import gc
import os
import ssl
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

_LOADERS = ("load_verify_locations", "set_default_verify_paths")
_USERS = ("wrap_socket", "wrap_bio", "cert_store_stats", "get_ca_certs")

_Method = Callable[..., Any]


@contextmanager
def lazy_certificates(in_client: Callable[[], bool]) -> Iterator[None]:
    waiting: WeakKeyDictionary[ssl.SSLContext, list[_Method]] = WeakKeyDictionary()
    lock = threading.RLock()

    def load(context: ssl.SSLContext) -> None:
        with lock:
            for loader in waiting.pop(context, ()):
                loader(context)

    def put_off(original: _Method) -> _Method:
        def method(context: ssl.SSLContext, *args: Any, **kwargs: Any) -> None:
            # A wrong path should still be refused at once.
            paths = filter(None, (*args[:2], kwargs.get("cafile"), kwargs.get("capath")))
            if not (in_client() and all(map(os.path.exists, paths))):
                original(context, *args, **kwargs)
                return
            with lock:
                waiting.setdefault(context, []).append(partial(_call, original, args, kwargs))

        return method

    def loading_first(original: _Method) -> _Method:
        def method(context: ssl.SSLContext, *args: Any, **kwargs: Any) -> Any:
            load(context)
            return original(context, *args, **kwargs)

        return method

    try:
        with ExitStack() as undo:
            for names, wrap in ((_LOADERS, put_off), (_USERS, loading_first)):
                for name in names:
                    method = wrap(getattr(ssl.SSLContext, name))
                    undo.enter_context(patch.object(ssl.SSLContext, name, method))
            yield
    finally:
        if len(waiting) > 2:  # most are garbage by now
            gc.collect()
        for context in list(waiting):
            with suppress(OSError):  # a file that has gone; the context then trusts less, not more
                load(context)


def _call(method: _Method, args: Any, kwargs: Any, context: ssl.SSLContext) -> None:
    method(context, *args, **kwargs)

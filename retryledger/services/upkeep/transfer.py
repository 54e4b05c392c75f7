"""Exporting a ledger and importing one, by way of a file or a stream."""

import shutil
import tempfile
from pathlib import Path
from typing import IO

from retryledger.adapters.files.disk import EXPORT, replacing
from retryledger.adapters.store.backup import Transferred, export_ledger, import_ledger
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.services.context import Context
from retryledger.services.enqueueing import inbox
from retryledger.services.lookup import Select


def export(context: Context, path: Path) -> Transferred:
    with replacing(path, EXPORT) as file:
        is_pipe = path.exists() and not path.is_file()
        return stream(context, file) if is_pipe else _write(context, file)


def stream(context: Context, out: IO[bytes]) -> Transferred:
    """Export to a pipe, by way of a file with no name, since a transaction may start over."""
    with tempfile.TemporaryFile() as spool:
        moved = _write(context, spool)
        spool.seek(0)
        shutil.copyfileobj(spool, out)
    return moved


def restore(context: Context, checked: IO[bytes]) -> Transferred:
    return context.store.write(lambda t: import_ledger(t.session, checked), exclusive=True)


def _write(context: Context, file: IO[bytes]) -> Transferred:
    def write(transaction: Transaction) -> Transferred:
        file.seek(0)
        file.truncate()
        return export_ledger(transaction.session, file)

    # An export has no place for requests that are not yet events.
    inbox.catch_up(context.store, context.config, about=[Select()])
    return context.store.read(write)

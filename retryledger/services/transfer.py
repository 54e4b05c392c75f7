"""Exporting a ledger, to a file or to a stream."""

import shutil
import tempfile
from pathlib import Path
from typing import IO

from retryledger.adapters.files.disk import replacing
from retryledger.adapters.store.backup import Transferred, export_ledger
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.errors import InvalidInput
from retryledger.services import inbox
from retryledger.services.context import Context


def export(context: Context, path: Path) -> Transferred:
    ours = context.store.backend.path
    if ours and str(path.resolve()) in (f"{ours}{suffix}" for suffix in ("", "-wal", "-shm")):
        raise InvalidInput(f"{path} is the ledger itself; export to another file")
    if path.exists() and not path.is_file():  # a pipe or a device
        with replacing(path) as stream:
            return export_to_stream(context, stream)

    def write(transaction: Transaction) -> Transferred:
        with replacing(path, private=True) as file:
            return export_ledger(transaction.session, file)

    _empty_inbox(context)
    return context.store.read(write)


def export_to_stream(context: Context, stream: IO[bytes]) -> Transferred:
    """By way of a file with no name, since a transaction may have to start over."""

    def write(transaction: Transaction) -> Transferred:
        spool.seek(0)
        spool.truncate()
        return export_ledger(transaction.session, spool)

    _empty_inbox(context)
    with tempfile.TemporaryFile() as spool:
        moved = context.store.read(write)
        spool.seek(0)
        shutil.copyfileobj(spool, stream)
    return moved


def _empty_inbox(context: Context) -> None:
    """An export has no place for requests that are not yet events."""
    inbox.catch_up(context.store, context.config, every_kind=True)

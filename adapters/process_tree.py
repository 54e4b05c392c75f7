"""Running the user's command, and ending it together with everything that it started."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Self

import psutil

from retryledger.domain.errors import InvalidInput

_STDERR = 2
_GRACE = 1.0  # seconds between asking the processes to end and killing them


class ProcessTree:
    """The command's output goes to our standard error, which leaves standard output to us."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str]) -> None:
        try:
            self._root = subprocess.Popen(command, env=env, stdout=_STDERR, start_new_session=True)
        except FileNotFoundError:
            hint = "; give a program and its arguments apart, or use sh -c" * (" " in command[0])
            raise InvalidInput(f"cannot start {command[0]!r}: no such program{hint}") from None
        except OSError as error:
            raise InvalidInput(f"cannot start {command[0]!r}: {error.strerror}") from None
        self._known = {psutil.Process(self._root.pid)}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        members = self.running()
        for process in members:
            with suppress(psutil.Error):
                process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._root.wait(_GRACE)
        # A process may start another while it is being ended.
        for _round in range(100):
            if not (members := self.running()):
                break
            if hasattr(os, "killpg"):
                with suppress(OSError):
                    os.killpg(self._root.pid, signal.SIGKILL)
            for process in members:
                with suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs(members, 0.02)
        self._root.poll()

    @property
    def exit_code(self) -> int | None:
        return self._root.poll()

    def running(self) -> list[psutil.Process]:
        """The command and its descendants that are still alive.

        Call it now and then. A child that leaves the session is known only by its parent, so it
        must be seen before that parent exits.
        """
        if hasattr(os, "getsid"):
            for pid in psutil.pids():
                with suppress(OSError, psutil.Error):
                    if os.getsid(pid) == self._root.pid:
                        self._known.add(psutil.Process(pid))
        reached: set[psutil.Process] = set()
        for process in sorted(filter(_alive, self._known), key=lambda process: process.pid):
            if process not in reached:
                with suppress(psutil.Error):
                    reached.update([process, *process.children(recursive=True)])
        self._known = set(filter(_alive, reached))
        return list(self._known)


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False

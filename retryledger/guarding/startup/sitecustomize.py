"""Guard this Python process, and then run the `sitecustomize` that this one hides, if there is one.

Every Python that the command starts imports this, whatever its version and its packages.
"""

import os
import sys


def _run_the_hidden_one():  # type: ignore[no-untyped-def]
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


def _guard():  # type: ignore[no-untyped-def]
    try:
        from retryledger.guarding.everywhere import guard_as_told
    except (ImportError, SyntaxError):
        note = "retryledger: not guarding " + sys.executable + ", which lacks the package\n"
        sys.stderr.write(note)
    else:
        guard_as_told()


if __name__ == "sitecustomize":
    try:
        _run_the_hidden_one()  # type: ignore[no-untyped-call]
    finally:
        _guard()  # type: ignore[no-untyped-call]

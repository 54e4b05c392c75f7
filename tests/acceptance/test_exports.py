"""What a user's editor and type checker see of the package is what runs."""

import inspect
import re
import tomllib
from pathlib import Path

import retryledger
from retryledger import AsyncLedger, Ledger, Worker


def test_every_public_name_loads():
    assert "Ledger" in retryledger.__all__
    assert [name for name in retryledger.__all__ if not hasattr(retryledger, name)] == []


def test_each_type_that_a_public_call_returns_is_exported():
    calls = [getattr(retryledger, name) for name in ("replay", "simulate", "bound")]
    for owner in (Ledger, Worker):
        calls += [call for name, call in vars(owner).items() if not name.startswith("_")]
    returned = {
        name.rpartition(".")[2]
        for call in filter(inspect.isfunction, calls)
        for name in re.findall(r"[\w.]+", str(call.__annotations__["return"]))
    }
    others = {"Any", "None", "Iterator", "DataFrame", "C", "T"}
    assert {name for name in returned if name[0].isupper()} - others <= set(retryledger.__all__)


def test_the_async_ledger_has_every_method():
    assert {name for name in vars(Ledger) if not name.startswith("_")} <= set(vars(AsyncLedger))


def test_the_wheel_is_given_every_package_and_data_file():
    root = Path(__file__).parents[2]
    built = tomllib.loads((root / "pyproject.toml").read_text())["tool"]["setuptools"]
    packages, data, shipped = set(), set(), set()
    for name, folder in built["package-dir"].items():
        for path in (root / folder).rglob("*"):
            if path.name == "__init__.py":
                package = ".".join((name, *path.parent.relative_to(root / folder).parts))
                packages.add(package)
                for pattern in (
                    *built["package-data"]["*"],
                    *built["package-data"].get(package, ()),
                ):
                    shipped.update(path.parent.glob(pattern))
            elif path.is_file() and path.suffix not in (".py", ".pyc"):
                data.add(path)
    assert packages == set(built["packages"])
    assert data == shipped

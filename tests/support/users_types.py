"""Type-check the examples and the manual's Python as a user would: no plugin, mypy and pyright."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
            blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)
            for number, block in enumerate(blocks, 1):
                stem = f"{page.parent.name}_{page.stem}_{number}"
                (folder / f"{re.sub(r'[^A-Za-z0-9]', '_', stem)}.py").write_text(block)
        shutil.copytree(ROOT / "examples", folder / "examples")
        (folder / "retryledger").symlink_to(ROOT / "retryledger")
        files = [
            str(path.relative_to(folder))
            for path in (*folder.glob("*.py"), *(folder / "examples").rglob("*.py"))
        ]
        mypy = [
            *("mypy", "--config-file=", "--check-untyped-defs", "--explicit-package-bases"),
            *("--follow-imports=silent", "--ignore-missing-imports"),
            f"--cache-dir={ROOT / '.mypy_cache/users'}",
        ]
        pyright = ["pyright", "--pythonpath", sys.executable]
        # This keeps pyright's wrapper from asking the network for a newer version.
        env = os.environ | {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
        codes = [
            subprocess.run([sys.executable, "-m", *tool, *files], cwd=folder, env=env).returncode
            for tool in (mypy, pyright)
        ]
    return max(codes)


if __name__ == "__main__":
    sys.exit(main())

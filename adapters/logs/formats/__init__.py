"""The log formats, each a file of data. Their names are cheap to import, for `--help`."""

from pathlib import Path

FOLDER = Path(__file__).parent
NAMES = tuple(sorted(path.stem for path in FOLDER.glob("*.toml")))

"""The names of the built-in log formats. Cheap to import, since `--help` lists them."""

from pathlib import Path

FOLDER = Path(__file__).with_name("formats")
NAMES = tuple(sorted(path.stem for path in FOLDER.glob("*.toml")))

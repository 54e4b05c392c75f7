"""Settings, from TOML or from Python."""

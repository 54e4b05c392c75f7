"""The log formats, one TOML file each. docs/how-to/log-formats.md says how to write one."""

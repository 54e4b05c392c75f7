"""The folder that `retryledger run` puts on PYTHONPATH, so it holds one module only."""

"""The formats of checkpoints and config.json."""

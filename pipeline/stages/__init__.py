"""One module per command: its config type `Config` and its `run` function."""

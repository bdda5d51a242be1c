"""Text in, token files out. Never imports torch."""

"""Build, train, evaluate and sample GPT models."""

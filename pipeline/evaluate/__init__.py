"""Scores for a model."""

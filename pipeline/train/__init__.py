"""Optimizing a model on any number of devices."""

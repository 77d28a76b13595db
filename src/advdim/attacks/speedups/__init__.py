"""Faster copies of a model, for searches to run on."""

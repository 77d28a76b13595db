"""Metrics computed from per-image rows and from images."""

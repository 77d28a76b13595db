"""Batches, the faster copy of the model, and verification."""

"""The one migration: it supplies what an earlier advdim did not store, so that no reader has to ask."""

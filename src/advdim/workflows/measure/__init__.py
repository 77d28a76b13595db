"""`advdim measure`."""

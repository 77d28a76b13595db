"""`advdim subspace`."""

"""`advdim localize`."""

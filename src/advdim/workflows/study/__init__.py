"""`advdim study` and `advdim demo`."""

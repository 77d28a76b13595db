"""`advdim harden` and `advdim.harden`."""

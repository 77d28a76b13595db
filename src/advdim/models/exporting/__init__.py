"""Files that load without advdim, and that tell advdim their classes and preprocessing."""

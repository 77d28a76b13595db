"""Where a perturbation may lie, and how the search steps there."""

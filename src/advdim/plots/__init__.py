"""Drawing from plain arrays, for reports and for results in a notebook."""

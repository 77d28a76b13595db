"""Figures, tables and the page, all pure functions of a run's rows."""

"""The engine, its update rules, constraints and diagnostics."""

"""A user's own model and photos, made ready for a workflow."""

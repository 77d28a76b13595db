"""`method="auto"`: which attack each image gets. `stages.py` has the list."""

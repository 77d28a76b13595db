"""What counts as an example, and the best one so far for each image."""

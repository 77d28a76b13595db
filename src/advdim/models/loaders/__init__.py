"""One loader for each format. Each returns a `Classifier`."""

"""Each command as a function: check the input, do the work in a run folder, and write the report.

In each package, `command.py` holds the function, whose options are those of the command line with
underscores. It imports `work.py` late, so that a bad option is refused before PyTorch has loaded.
"""

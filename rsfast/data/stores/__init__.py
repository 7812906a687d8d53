"""The files that hold a dataset's pixels."""

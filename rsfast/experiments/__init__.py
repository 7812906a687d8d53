"""The papers' experiments: reading a pipeline, running it over seeds and writing its table."""

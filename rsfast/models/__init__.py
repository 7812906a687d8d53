"""Networks, ensembles and the model file."""

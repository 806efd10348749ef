"""Loading a model once for each GPU."""

"""Thread and process pools, and private streams."""

"""Every call to the CUDA driver."""

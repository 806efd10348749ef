"""Which GPUs work, who gets which, and claims on them."""

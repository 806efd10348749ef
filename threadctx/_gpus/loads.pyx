"""The policy of least load. It is compiled because a pool's scheduler uses it under its lock."""


def by_load(shares, loads, tie_breaks):
    """The GPUs in `shares`: by their load for each share, and then by the lowest tie-break."""
    return sorted(shares, key=lambda gpu: (loads.get(gpu, 0) / shares[gpu], tie_breaks.get(gpu, 0)))

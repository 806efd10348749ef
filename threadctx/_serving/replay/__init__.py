"""Replaying calls as CUDA graphs: what to record, what to keep, and launching."""

"""Carrying a scope to tasks, generators, greenlets and threads."""

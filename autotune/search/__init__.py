"""Choosing what to measure, and the runs that do it."""

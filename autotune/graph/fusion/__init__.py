"""Passes over a `Network` of calls, which run after lowering. Each has a file."""

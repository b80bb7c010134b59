"""This package judges a history of benchmarks, and writes a summary and a static site."""

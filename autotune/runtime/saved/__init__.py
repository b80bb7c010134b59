"""This package saves and loads models. docs/shipping.md describes the file.

Every later release must open what is saved today. So the manifest has names of its own, and does
not follow the classes that it is made from.
"""

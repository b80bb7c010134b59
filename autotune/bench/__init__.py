"""Timing workloads beside vendor libraries, and keeping track of the results night by night."""

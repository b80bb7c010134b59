"""Templates for OpenCL CPU devices."""

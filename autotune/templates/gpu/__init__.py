"""Templates for GPUs, each written once for CUDA, HIP and OpenCL."""

"""Each template for GPUs is written once, for CUDA, HIP and OpenCL."""

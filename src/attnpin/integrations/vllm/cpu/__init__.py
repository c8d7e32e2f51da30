"""Run vLLM on a CPU from its official wheel, which is built for CUDA."""

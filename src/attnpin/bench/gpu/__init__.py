"""What `make gpu-check` times, in bfloat16, beside the strongest peers."""

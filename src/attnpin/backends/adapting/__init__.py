"""What the adapters of other projects' kernels share: ways to rewrite a call into one they take."""

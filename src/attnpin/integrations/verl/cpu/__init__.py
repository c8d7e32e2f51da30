"""What only lets verl run without a GPU, to try a config or to test. It changes no arithmetic."""

"""Small random models of every transformers type, and a verdict on each under a pin."""

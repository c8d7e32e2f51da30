"""What `rollout` takes from `generate`: its settings, processors, caches and loop."""

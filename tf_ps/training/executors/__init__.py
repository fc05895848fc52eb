"""Who runs the dense step: this device, the replicas of a strategy, or another process."""

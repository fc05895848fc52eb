"""Where and when the stages of a step run: on this device, on replicas, or in another process."""

"""What an online job saves, publishes and reports, and restores from."""

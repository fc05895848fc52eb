"""What an online job writes and a follower reads."""

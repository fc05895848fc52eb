"""Saved tables: checkpoints, serving exports and PaddlePaddle's format."""

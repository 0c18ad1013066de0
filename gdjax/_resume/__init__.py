"""Carrying a call on: what makes two calls the same, and the checkpoints that hold their runs."""

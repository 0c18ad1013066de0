"""Decides which runs step when and where."""

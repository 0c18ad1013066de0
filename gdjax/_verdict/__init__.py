"""The check for a minimum, on a plain function."""

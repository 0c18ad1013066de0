"""Studies of more than one sweep: `tune` and `concat`."""

"""From the values and functions that the user gave to a solver."""

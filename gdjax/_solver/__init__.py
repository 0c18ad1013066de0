"""One run: its steps and rules, and the solvers that wrap them."""

"""Timings that anyone can rerun. `docs/performance.md` has the method and the figures."""

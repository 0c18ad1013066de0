"""Runs the kernel over many lanes. Every fast path here is a transformation of that one kernel."""

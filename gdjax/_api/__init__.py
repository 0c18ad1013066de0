"""The entry points: from arguments to a job, and from its end to a result."""

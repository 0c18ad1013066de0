"""One run: the kernel and its parts. Nothing here knows of lanes, threads or the host."""

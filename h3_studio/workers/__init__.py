"""Executors, and the transport between the server process and worker processes."""

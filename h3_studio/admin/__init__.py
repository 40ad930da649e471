"""The maintainer tabs, which exist only with H3_DEBUG=1."""

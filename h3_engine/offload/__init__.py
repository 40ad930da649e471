"""Keeps the weights that a request needs on the GPU, and offloads the rest to host memory."""

"""The step loop, and the ways to host it."""

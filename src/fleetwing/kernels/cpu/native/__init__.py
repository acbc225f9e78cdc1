"""The kernels' source, in numba. It is imported only when the cache lacks a kernel."""

"""The built-in kernels, and how a kernel describes itself."""

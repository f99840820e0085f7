"""One GPU backend, with `metal` and `cuda` as thin subclasses that compile the same kernels."""

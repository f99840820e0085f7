"""The kernels' text, and beside it their launch configurations: tile sizes, blocks and macros."""

"""RWKV 4 to 7."""

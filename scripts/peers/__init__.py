"""Other runners, and the model files they need, for scripts/bench_peers.py."""

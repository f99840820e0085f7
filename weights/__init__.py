"""Finding, fetching and reading checkpoints."""

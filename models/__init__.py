"""The networks and their tokenizers."""

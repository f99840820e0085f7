"""The networks, and the decoding that turns their logits into text."""

"""Text with RWKV: from a prompt or a chat to a request for the engine, and from tokens to text."""

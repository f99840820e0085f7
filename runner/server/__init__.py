"""OpenAI's HTTP API over loaded models. All but `limits` needs the `serve` extra."""

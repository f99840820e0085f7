"""The model that ships with the package."""

import runner
from runner.weights.names import DEMO

# What BlinkDL's `rwkv` package 0.8.32 gives from these weights: greedy, strategy `cpu fp32`.
PROMPT = "An empty prompt"
CONTINUATION = (
    " and security and the proper consideration of the present session of Congress.\n"
    "The recommendations of the Secretary of the Inter"
)


def test_the_demo_gives_the_rwkv_packages_greedy_tokens(cli, backend_name):
    options = ["--backend", backend_name, "--precision", "float32", "--temperature", 0, "-n", 128]
    code, out, _ = cli("rwkv", "--model", "demo", "--prompt", PROMPT, *options)
    assert (code, out.rstrip("\n")) == (0, CONTINUATION)


def test_the_demo_samples_the_same_text_on_every_backend(backend_name):
    texts = []
    for name in ("cpu", backend_name):
        generation = runner.load_rwkv("demo", backend=name, precision="float32").generate(
            PROMPT, max_tokens=64
        )
        texts.append("".join(token.text for token in generation))
    assert texts[0] == texts[1]
    assert not CONTINUATION.startswith(texts[0])


def test_the_demo_knows_english_in_its_default_precision(backend_name):
    model = runner.load_rwkv("demo", backend=backend_name)
    sentence = "The people of this country have long been at peace with their neighbors."
    assert model.score(sentence).mean_nll < 1.5 < 3 < model.score(sentence[::-1]).mean_nll


def test_the_demo_is_small():
    assert DEMO.stat().st_size <= 6_000_000

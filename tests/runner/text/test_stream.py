import random

from runner.text.stream import TextStream


def test_any_cutting_of_the_bytes_gives_the_text_before_the_first_stop():
    draw = random.Random(0)
    for _ in range(2000):
        whole = "".join(draw.choices("aab\n녕🦆", k=12))
        stop = "".join(draw.choices("aab\n녕🦆", k=draw.randint(1, 4)))
        data, stream, shown = whole.encode(), TextStream([stop, "never"]), ""
        while data and not stream.stopped:
            cut = draw.randint(1, 5)
            shown += stream.push(data[:cut])
            data = data[cut:]
        shown += stream.push(b"", final=True)
        assert (shown, stream.stopped) == (whole.split(stop)[0], stop in whole)


def test_text_is_held_only_while_it_could_be_a_stop():
    stream = TextStream(["END"])
    assert [stream.push(piece) for piece in (b"an E", b"N", b"T", b"!")] == ["an ", "", "ENT", "!"]


def test_a_reply_starts_with_its_opening_and_no_space():
    stream = TextStream(opening="<think")
    assert [stream.push(piece) for piece in (b" ", b">a", b" b")] == ["", "<think>a", " b"]

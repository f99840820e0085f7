"""An LSTM's recurrence on the host, for small networks that run beside a model, such as a VAD."""

import numpy as np
from numpy.typing import NDArray

from runner.backends.accelerate import as_byte_rows, open_engine
from runner.backends.host import blas_threads
from runner.errors import BackendError

Floats = NDArray[np.float32]


def lstm(inputs: Floats, weight_hh: Floats, h: Floats, c: Floats) -> tuple[Floats, Floats, Floats]:
    """Each step's hidden state, (time, size), and the last `h` and `c`. No argument is changed.

    As in `torch.nn.LSTM`, the gates are i, f, g, o, and `weight_hh` is (4 * size, size). `inputs`
    is (time, 4 * size): `x @ weight_ih.T` plus both biases. The kernel releases the GIL.
    """
    try:
        engine = open_engine(threads=1)
    except BackendError:
        return plain_lstm(inputs, weight_hh, h, c)
    state, states = np.array([h, c], np.float32), np.empty((len(inputs), len(h)), np.float32)
    weight = engine.pack(*as_byte_rows(weight_hh))
    engine.lstm(weight, np.ascontiguousarray(inputs, np.float32), state, states)
    return states, state[0], state[1]


def plain_lstm(
    inputs: Floats, weight_hh: Floats, h: Floats, c: Floats
) -> tuple[Floats, Floats, Floats]:
    """`lstm` in NumPy, for installs without the kernels. Calls are its cost, so they are few."""
    size = len(h)
    # One tanh serves all four gates, since sigmoid(x) = (1 + tanh(x / 2)) / 2.
    scale = np.repeat(np.array([0.5, 0.5, 1, 0.5], np.float32), size)
    recurrence = np.ascontiguousarray(weight_hh.T * scale, np.float32)
    states, c = np.empty((len(inputs), size), np.float32), c.astype(np.float32)
    gates, sigmoids = np.empty((2, 4 * size), np.float32)
    halves = np.full_like(gates, 0.5)
    i, f, _, o = sigmoids.reshape(4, size)
    g = gates.reshape(4, size)[2]
    h = h.astype(np.float32)
    with blas_threads(1):
        for projected, state in zip(inputs * scale, states, strict=True):
            np.dot(h, recurrence, gates)
            gates += projected
            np.tanh(gates, gates)
            np.multiply(gates, halves, sigmoids)
            sigmoids += halves
            c *= f
            c += i * g
            h = np.multiply(o, np.tanh(c), state)
    return states, h.copy(), c

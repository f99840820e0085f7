"""The `runner` command. Each subcommand is a module, which imports the models only when it runs."""

import _signal  # type: ignore[import-not-found]  # `signal` is slow to import
import gc
import os
import sys


def main() -> None:
    if _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler:
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)  # no traceback until ours is in place
    from runner.cli import signals

    signals.install()  # before the slow imports
    # NumPy's BLAS threads spin for a while once started. Only `cpu` needs them, and turns them on.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(50_000)  # or a twentieth of a short run goes on collecting during imports
    try:
        from runner.cli import commands, memory, terminal

        terminal.replace_closed_streams()
        memory.share_one_heap()
        code = commands.run(sys.argv[1:])
    finally:
        signals.finish()
    gc.freeze()  # spares the last collection
    sys.exit(code)

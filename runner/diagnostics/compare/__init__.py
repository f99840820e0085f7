"""Regression runs: hold backends to a reference, and find the first module that differs.

comparison  runs each backend in a process of its own, the reference first
rwkv        what to run, and how to force the reference's tokens on it
whisper     the same, with excerpts for the reference's windows and version1 for older baselines
recorder    turns one backend's run into a record for each case, using trace, logits and sketch
tape        gives each module the reference's input, where two backends round differently
tolerances  how far two runs may be apart
verdict     holds a record to the reference's
baseline    a reference's records as a file
reports     text, JSON and JUnit, in the words of findings
"""

RWKV_DEFAULTS = {"max_tokens": 64, "temperature": 0.0, "seed": 0}

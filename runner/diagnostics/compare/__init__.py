"""Regression runs: hold backends to a reference, and find the first module that differs.

comparison  runs each backend in a process of its own, the reference first
rwkv        what to run, and how to force the reference's tokens on it
whisper     the same, with excerpts for the reference's windows and version1 for older baselines
recorder    turns one backend's run into a record, using trace, logits and sketch
verdict     holds a record to the reference's
baseline    a reference's record as a file
reports     text, JSON and JUnit
"""

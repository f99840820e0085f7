"""Regression runs: hold backends to a reference, and find the first module that differs.

comparison  runs each backend in a process of its own, the reference first
rwkv        what to run, and how to feed it the reference's tokens
whisper     the same
recorder    turns one backend's run into a record, using trace, logits and sketch
verdict     holds a record to the reference's
baseline    a reference's record as a file
reports     text, JSON and JUnit
"""

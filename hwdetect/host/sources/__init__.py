"""Live answers that no file gives. Each module's `ask` returns JSON data, or None if its source is absent.

A root holds the same data as `.hwdetect/MODULE.json`, so an answer's keys are part of the capture format.
"""

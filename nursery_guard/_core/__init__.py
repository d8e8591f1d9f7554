"""Supervising a tree of subagents on trio. `run.py` is the heart; start reading there.

`accounting` has the rules of counting. `patterns` uses only the core's public API.
"""

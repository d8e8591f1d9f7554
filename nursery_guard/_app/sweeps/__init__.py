"""Sweeps: one function over many items, each in a tree of its own."""

"""Layer 1: sessions on trio. `run.py` is the heart; start reading there."""

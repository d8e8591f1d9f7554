"""Layer 0: the rules, as plain data and functions. No I/O, no await, no clock."""

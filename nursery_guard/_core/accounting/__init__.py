"""The rules of counting, as plain data and functions. No I/O, no await, no clock."""

"""Decides what each step computes and where its KV lives. NumPy only."""

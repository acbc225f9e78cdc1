"""Tuned twins of the ops, one folder for each platform."""

"""Twins of the ops for the host's processor. docs/cpu.md says how they fit together."""

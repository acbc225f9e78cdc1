"""Fleetwing: an LLM inference and serving engine."""

"""Transformers' own model code: on our engine where a check allows, or else on its own cache."""

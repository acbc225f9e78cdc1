"""Modules that hold weights and call ops."""

"""Carries out step plans on one device."""

"""Typed settings, and how recipes and overrides make them."""

"""Immutable artifacts and where they are kept."""

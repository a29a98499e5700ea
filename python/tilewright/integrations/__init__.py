"""Tilewright inside other libraries."""

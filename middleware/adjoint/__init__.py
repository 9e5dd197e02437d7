"""Exact derivatives through communication."""

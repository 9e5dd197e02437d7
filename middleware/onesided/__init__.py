"""Coarrays, and the calls that order accesses to them."""

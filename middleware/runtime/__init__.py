"""Contexts, requests and their completion."""

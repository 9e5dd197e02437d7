"""What `python -m middleware` checks and reports."""

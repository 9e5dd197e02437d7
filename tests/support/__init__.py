"""Models and helpers that several test folders share."""

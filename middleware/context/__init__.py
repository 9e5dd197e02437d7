"""What we keep for a communicator: private channels, agreement among its ranks, and windows."""

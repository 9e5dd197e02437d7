"""The public communicator: persistent modes and partitioned communication."""

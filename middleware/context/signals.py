"""The old way to a context's channel and comparer, for the callers that have yet to switch."""

from .context import Context


class Signals:
    def __init__(self, context: Context) -> None:
        self.comparer = context.comparer
        self.require_present, self.barrier = context.channel.require_present, context.channel.barrier

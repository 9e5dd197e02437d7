"""Gives a new array the halo calls that one made alike has already checked and bound."""

from ..binding.replay import Action
from ..geometry.remembering import pickled
from ..requests.async_ids import checked_async_id
from ..requests.settings import settings
from ..transfer.exchange import Label
from ..transfer.work import Pattern
from .halo import action_of, checked_options, halo_action, halo_work, with_defaults
from .moving_walls import MovingWall
from .share import Share
from .tasks import require_members

MOST_PATTERNS = 8


def halo_call(operation: str, share: Share, async_id: int | None, arguments: tuple[object, ...]) -> Action:
    """The action of one array's own `reflect` or `reduce_shadow`."""
    async_id = None if async_id is None else checked_async_id(async_id)
    patterns = share.halo_patterns if arguments[-1] is None else None
    key = operation, share.order, pickled(with_defaults(share, arguments))
    if patterns is not None and key in patterns and not settings().check:
        require_members(operation, share.nodes)
        pattern = patterns[key]
        label = Label(operation, share.subject, (share.identity,), pattern.arguments)
        return action_of(pattern.work_for(label, share.padded, share), async_id)
    shares, options = checked_options(operation, [share], arguments, blocking=async_id is None)
    if settings().check or len(shares) > 1:
        return halo_action(operation, shares, options, async_id)
    work = halo_work(operation, shares, options)
    if work.may_be_pattern:
        work.varied = MovingWall(share.layout, options[0])
        if patterns is not None and key[2] and len(patterns) < MOST_PATTERNS:
            patterns[key] = Pattern(work)
    return action_of(work, async_id)

"""Who may use which tags of a context's two private communicators.

MPI promises only 32,768 tags, so each user gets quarters of however many there are:

| Quarter | The channel's communicator | The arrays' communicator |
|---|---|---|
| 1 | The fixed tags, then adjoints | Exchanges of one array |
| 2 | Groups of partitioned sends | Exchanges of several arrays |
| 3 | The same | Slabs of partitioned reflects |
| 4 | The same | Messages that found no room in the mailbox, then a tag each for packets and tallies |
"""

from functools import cache
from typing import NamedTuple

# A message that a program left unread on a freed communicator can turn up on ours, and most have small tags.
CONTROL_TAG, MEETING_TAG, PRODUCT_TAG, VOTE_TAG, FIRST_ADJOINT_TAG = range(1361, 1366)


class TagRanges(NamedTuple):
    adjoints: range
    groups: range
    one_array: range
    several_arrays: range
    slabs: range
    spills: range
    packets: int
    tallies: int


@cache
def tag_ranges(tag_ub: int) -> TagRanges:
    quarter = (tag_ub + 1) // 4
    one, several, slabs, last = (range(k * quarter, (k + 1) * quarter) for k in range(4))
    adjoints, groups = range(FIRST_ADJOINT_TAG, quarter), range(quarter, 4 * quarter)
    return TagRanges(adjoints, groups, one, several, slabs, last[:-2], *last[-2:])

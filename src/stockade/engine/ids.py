"""How the user and group ids inside a service map to those outside it."""

OWN_IDS = 65536
# There are too few ids to give each cell all that a file may have. So the rare high ones lie in one range, which every
# cell maps alike, and which no account of the host uses.
_HIGH_OFFSET, LAST_ID = 1 << 31, (1 << 31) - 2


def mappings(id_base: int, inner_base: int = 0) -> list[tuple[int, int, int]]:
    """The first id inside, the first outside, and how many. With an `inner_base`, inside is another cell's outside."""
    high = OWN_IDS + _HIGH_OFFSET
    return [(inner_base, id_base, OWN_IDS), (high if inner_base else OWN_IDS, high, LAST_ID + 1 - OWN_IDS)]


def inside(outside: int, id_base: int) -> int:
    return outside - (_HIGH_OFFSET if id_base and outside >= _HIGH_OFFSET + OWN_IDS else id_base)

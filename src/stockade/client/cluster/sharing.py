"""Carries a run's totals, canaries and refused destinations between its parts, so that they hold across nodes.

A node can add to what the others are told, and can take nothing from it.
"""

from collections import Counter
from collections.abc import Callable

import anyio

from stockade.client.cluster.nodes import Node
from stockade.client.connection import in_background
from stockade.client.warden import ask
from stockade.errors import StockadeError
from stockade.wire.spread import MAX_NEWS, First, ShareRun, Total

_EVERY_S = 0.5
_MOST_FROM_A_NODE = 100_000  # of each kind
_RATE: Total = "commands_per_minute"


class Sharing:
    def __init__(self) -> None:
        self._began = anyio.current_time()
        self._used: Counter[Total] = Counter()  # by every part, lost ones too
        self._news: list[tuple[str, First]] = []  # with the part that each came from
        self._known: set[tuple[str, str]] = set()
        self._taken: Counter[tuple[Node, str]] = Counter()

    async def join(self, node: Node, run: str, on_end: Callable[[StockadeError], object]) -> None:
        """It returns once that part knows all that the others have said. The part must not go on after `on_end`."""
        own, told = Counter[Total](), 0

        async def share() -> None:
            nonlocal told
            news, told = self._news[told : told + MAX_NEWS], min(len(self._news), told + MAX_NEWS)
            age_s, others = anyio.current_time() - self._began, [first for source, first in news if source != run]
            used = {budget: min(amount - own[budget], 2**79) for budget, amount in self._used.items()}
            shared = await ask(ShareRun(run=run, age_s=age_s, used=used, news=others), home=node)
            for budget, amount in shared.used.items():
                if amount > own[budget] or budget == _RATE:
                    self._used[budget] += amount - own[budget]
                    own[budget] = amount
            for first in shared.news:
                if (first.kind, first.value) not in self._known and self._taken[node, first.kind] < _MOST_FROM_A_NODE:
                    self._taken[node, first.kind] += 1
                    self._known.add((first.kind, first.value))
                    self._news.append((run, first))

        async def keep_sharing() -> None:
            try:
                while True:
                    await anyio.sleep(_EVERY_S if len(self._news) - told < MAX_NEWS else 0)
                    await share()
            except StockadeError as error:
                self._used[_RATE] -= own[_RATE]
                on_end(error)

        await share()
        while len(self._news) - told >= MAX_NEWS:
            await share()
        in_background(keep_sharing)

"""Keeps the adapters of the running requests within what the device holds."""

from collections import Counter

from fleetwing.core.config.lora import LoraConfig
from fleetwing.core.request import Adapter
from fleetwing.scheduler.sequence import Sequence


class AdapterPlaces:
    """A request whose adapter is in use may pass those that wait for a place, `patience` times.

    After that the adapters in use get no new requests, so that one of them gives up its place.
    """

    def __init__(self, config: LoraConfig, patience: int) -> None:
        self._config, self._patience = config, patience
        self._users: Counter[Adapter] = Counter()

    def admits(self, adapter: Adapter, unplaced: list[Sequence]) -> bool:
        """`unplaced` are the requests before this one that were turned away, oldest first."""
        if unplaced and unplaced[0].overtaken >= self._patience:
            return False
        if adapter in self._users:
            return True
        if len(self._users) == self._config.max_loras:
            return False
        vocabularies = sum(other.own_vocabulary for other in self._users)
        # Where there is no room for any, the runner refuses the request and says why.
        most = max(self._config.max_lora_vocabularies, 1)
        return not adapter.own_vocabulary or vocabularies < most

    def take(self, adapter: Adapter, unplaced: list[Sequence]) -> None:
        self._users[adapter] += 1
        if unplaced:
            unplaced[0].overtaken += 1

    def release(self, adapter: Adapter) -> None:
        self._users[adapter] -= 1
        if not self._users[adapter]:
            del self._users[adapter]

"""The embedded engine's LoRA cache, with the rules of TensorRT-LLM's."""

import threading
from collections import Counter

from .protocol import CACHE_FULL, NOT_CACHED, Array, RequestError

Packed = tuple[Array, Array]


class LoraCache:
    """Holds `capacity` adapters by task id, and evicts the least recently used idle one."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._adapters: dict[int, Packed] = {}
        self._users: Counter[int] = Counter()
        self._lock = threading.Lock()

    def acquire(self, task_id: int, sent: Packed | None) -> None:
        """Keep the task cached until `release`. One that is cached keeps its first weights."""
        with self._lock:
            packed = self._adapters.pop(task_id, sent)
            if packed is None:
                raise RequestError(f"LoRA task {task_id} {NOT_CACHED}")
            if len(self._adapters) >= self._capacity:
                idle = next((task for task in self._adapters if not self._users[task]), None)
                if idle is None:
                    raise RuntimeError(f"{CACHE_FULL}. There are no done tasks to evict")
                del self._adapters[idle], self._users[idle]
            self._adapters[task_id] = packed
            self._users[task_id] += 1

    def release(self, task_id: int) -> None:
        with self._lock:
            self._users[task_id] -= 1

    def contents(self) -> dict[int, Packed]:
        with self._lock:
            return dict(self._adapters)

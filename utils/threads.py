"""Work on many files at once. Threads are enough, since decoders release the interpreter's lock."""

import os
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed

THREADS = min(16, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 4)


def thread_map[Item, Result](work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """The results in order. Threads share one queue, since a task costs more than a small file."""
    waiting, results = deque(enumerate(items)), dict[int, Result]()
    if len(waiting) <= 1:
        return [work(item) for _, item in waiting]

    def drain() -> None:
        while True:
            try:
                index, item = waiting.popleft()
            except IndexError:
                return
            results[index] = work(item)

    with ThreadPoolExecutor(THREADS) as pool:
        try:
            for worker in as_completed([pool.submit(drain) for _ in range(THREADS)]):
                worker.result()
        finally:
            waiting.clear()  # After an error or Ctrl-C, each thread ends with the item in hand.
    return [results[index] for index in range(len(results))]

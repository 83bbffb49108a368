"""A bounded, ordered `map` in threads, which need neither fork nor shared memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_in_threads(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    thread_count: int,
    prefetch_count: int = 0,
) -> Generator[Result, None, None]:
    """Yield `function(item)` for each item, in order, computing ahead of the consumer.

    Closing the generator cancels the calls that have not started, and does not wait for the rest.

    Args:
        function: Called from several threads at once.
        items: Consumed lazily, so it may be very long.
        thread_count: The number of concurrent calls.
        prefetch_count: The number of further items to queue. At most
            `thread_count + prefetch_count + 1` results are in memory at once.
    """
    executor = ThreadPoolExecutor(thread_count)
    futures: deque[Future[Result]] = deque()
    try:
        for item in items:
            futures.append(executor.submit(function, item))
            if len(futures) > thread_count + prefetch_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        executor.shutdown(wait=False, cancel_futures=True)

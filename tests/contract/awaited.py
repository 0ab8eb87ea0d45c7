"""Lets a test that is written with blocking calls drive the asyncio API, on a real event loop."""

import asyncio
import inspect
import threading
from concurrent.futures import Future

import pinfold

_ASYNC = tuple(getattr(pinfold, name) for name in pinfold.__all__ if name.startswith("Async"))


class Loop:
    """Each calling thread has one task, since a process knows its reader by task."""

    def __init__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._own, self._queues = threading.local(), []

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        for queue, serving in self._queues:
            self._loop.call_soon_threadsafe(queue.put_nowait, None)
            serving.result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def usable(self):
        return self._thread.is_alive() and threading.current_thread() is not self._thread

    async def _serve(self, queue):
        while await self._answer(await queue.get()):
            pass

    async def _answer(self, job):
        if job is None:
            return False
        future, call = job
        try:
            value = call()
            future.set_result(await value if inspect.isawaitable(value) else value)
        except BaseException as error:
            future.set_exception(error)
        return True

    def call(self, function, *args, **kwargs):
        if not hasattr(self._own, "queue"):
            queue = self._own.queue = asyncio.Queue()
            serving = asyncio.run_coroutine_threadsafe(self._serve(queue), self._loop)
            self._queues.append((queue, serving))
        job = Future(), lambda: function(*args, **kwargs)
        self._loop.call_soon_threadsafe(self._own.queue.put_nowait, job)
        return self.wrap(job[0].result())

    def wrap(self, value):
        if inspect.isasyncgen(value):
            return self.iterate(value)
        if type(value) is list:
            return [*map(self.wrap, value)]
        return Awaited(self, value) if isinstance(value, _ASYNC) else value

    def iterate(self, items):
        try:
            while True:
                yield self.call(items.__anext__)
        except StopAsyncIteration:
            pass
        finally:
            if self.usable():  # The garbage collector can come here on any thread.
                self.call(items.aclose)


class Awaited:
    def __init__(self, loop, inner):
        self._loop, self._inner = loop, inner

    def __getattr__(self, name):
        found = getattr(self._inner, name)
        if callable(found):
            return lambda *args, **kwargs: self._loop.call(found, *args, **kwargs)
        return self._loop.wrap(found)

    def __enter__(self):
        return self._loop.call(self._inner.__aenter__)

    def __exit__(self, *error):
        self._loop.call(self._inner.__aexit__, *error)

    def __iter__(self):
        return self._loop.iterate(aiter(self._inner))

"""The runs in progress on a scope, so that one which writes can wait for those that read."""

import threading

RECHECK = 0.1  # seconds, in case Ctrl-C came between a run's end and its notice


class Runs:
    """A run enters itself in `active` under the scope's lock. One that only reads then frees the lock."""

    def __init__(self, lock: threading.RLock) -> None:
        self.active: dict[object, int] = {}  # the thread of each run
        self.waiting: set[int] = set()  # the threads that are in `wait`
        self._lock, self._ended = lock, threading.Condition(lock)

    def wait(self) -> None:
        """Wait until the other threads' runs have ended. The caller holds the lock, which is free meanwhile.

        A kernel may start a run of its own. If two such kernels waited for each other they would deadlock,
        so a thread that is inside a run stops waiting once every active thread is waiting too.
        """
        thread = threading.get_ident()
        try:
            self.waiting.add(thread)
            while running := set(self.active.values()):
                if thread in running and running <= self.waiting:
                    break
                self._ended.wait(RECHECK)
        finally:
            self.waiting.discard(thread)

    def notify(self) -> None:
        """Tell those who wait that a run has ended."""
        with self._lock:  # Ctrl-C in the condition's own `__enter__`, which is Python, could leave it held
            self._ended.notify_all()

    def forget_other_threads(self) -> None:
        """Call this in a forked child, where the parent's other threads do not exist."""
        self.active = {run: thread for run, thread in self.active.items() if thread == threading.get_ident()}
        self.waiting.clear()

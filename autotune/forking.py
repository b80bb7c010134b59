"""A forked process has its parent's objects, but none of its parent's other threads."""

import os
import threading
import weakref

_locks: weakref.WeakSet[threading.Lock] = weakref.WeakSet()


def new_lock() -> threading.Lock:
    """Return a lock that is free in a forked child, even if a thread of the parent held it."""
    _locks.add(lock := threading.Lock())
    return lock


def _release_locks() -> None:
    for lock in _locks:
        if lock.locked():
            lock.release()


os.register_at_fork(after_in_child=_release_locks)

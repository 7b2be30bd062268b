"""Pins while one thread sleeps in a function, and then runs that function on another."""

import queue
import sys
import threading
import time

import topomap
from tests.programs.starts.pools import say, team
from topomap.binding import other_threads

calls, real = [], other_threads._run_errand
other_threads._run_errand = lambda *event: calls.append(event) or real(*event)


def worker(requests):
    for _ in range(requests.get()):
        pass
    return team()


idle, busy, found = queue.SimpleQueue(), queue.SimpleQueue(), []
(sleeper := threading.Thread(target=lambda: found.append(worker(idle)))).start()
while sys._current_frames()[sleeper.ident].f_code is not worker.__code__:
    time.sleep(0.01)
topomap.pin("gpu:0")
busy.put(100_000)
worker(busy)
idle.put(0)
sleeper.join()
say(len(calls) < 100, *found)

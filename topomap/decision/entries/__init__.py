"""The five ways into the decision, one for each kind of caller.

    process.py   a process, for itself: `run` and `pin()`
    thread.py    one thread of a process: `pin(thread=True)`
    workers.py   the workers that a process is about to start: `--workers` and the pool
    job.py       a followed job as a whole: `run --follow` and `follow()`
    follower.py  a process of such a job, which has selected a GPU

Each finds its own scope and rank, and then calls the shared stages. A wrong request raises an
error, and a problem in the environment is a warning. `steps.py` has what several of them do alike.
"""

"""Decides what to do to a process, or to the workers that it starts. It changes nothing.

Start with `entries/`, which has one function for each kind of caller. Each goes through the
same stages, and no stage calls an earlier one:

    named, scope, rank   what is asked for, what may be used, and which rank this is: a `Situation`
    layout, sharing      who else divides the scope, and whether they share cores: a `Layout`
    allot                which cores and how many threads: an `Allotment`
    checks               warnings about that
    bindings, variables  all that is to be done to the process: a `Binding`
"""

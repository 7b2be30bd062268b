"""The commands, one short module each: parse, call, print.

A command's module has three parts. Its docstring is the text of its `--help`. `add_arguments`
declares its options. `main` takes the parsed options, and returns the exit status.
"""

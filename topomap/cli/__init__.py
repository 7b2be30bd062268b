"""The commands, one short module each: parse, call, print."""

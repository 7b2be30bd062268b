"""Decides who runs where. Nothing here changes a process."""

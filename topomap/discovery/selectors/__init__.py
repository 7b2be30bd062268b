"""Reads selectors, such as `cuda:1` or `numa:0.core:0-3`, and finds what they name."""

"""Rates, keys, paths, validation and the rule file. Nothing here does I/O."""

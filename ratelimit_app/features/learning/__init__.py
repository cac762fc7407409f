"""Rates that are learnt from traffic."""

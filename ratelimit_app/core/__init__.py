"""Rates, rules, matching and the decision: pure functions and values, with no Django or I/O."""

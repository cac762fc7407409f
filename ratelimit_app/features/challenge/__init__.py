"""Passes that browsers earn by a moment's work, when a rule with `challenge` refuses them."""

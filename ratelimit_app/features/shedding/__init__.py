"""Load: shedding the lowest tiers under overload, and adaptive rules."""

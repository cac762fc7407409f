"""Exact rate limits for Django and DRF, set in the admin and enforced through Redis."""

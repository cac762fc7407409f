"""Who is calling: addresses, credentials, kinds and tiers.

Each third-party package has one module, which imports it only if the site has it.
"""

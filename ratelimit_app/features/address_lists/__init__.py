"""Named lists of addresses, which allow, deny or give a tier."""

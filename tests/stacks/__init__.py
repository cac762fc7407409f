"""A site with third-party packages installed. `test_stacks.py` runs its `check_` files."""

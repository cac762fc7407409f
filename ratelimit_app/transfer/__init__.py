"""Moves rules between files and the database. The admin and the command both use it."""

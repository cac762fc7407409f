"""Costs that views charge and settle, and the ledger of what each client has used."""

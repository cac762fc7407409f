"""What ties the engine to a Django site."""

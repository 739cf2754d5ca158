"""The default criterion, which needs no tolerance from the user."""

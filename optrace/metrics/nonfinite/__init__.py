"""Rules about NaNs and infinities that need only their counts: what a call did with them, and which are intended."""

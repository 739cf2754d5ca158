"""Objects that a case has by their attributes: which ones are recorded so, and what they become at replay."""

"""The corpus and its verdicts as one HTML page."""

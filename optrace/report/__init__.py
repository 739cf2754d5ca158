"""Presenting cases and their verdicts: as an HTML page, as JUnit XML, and as pairs of cases that conflict."""

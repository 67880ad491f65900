"""Scores, agreement, operation counts, energy and the report."""

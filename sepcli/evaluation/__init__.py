"""Scoring runs and their reports."""

"""Runs a profile of gates, and keeps the evidence."""

"""Queries that read runs for reports and pages."""

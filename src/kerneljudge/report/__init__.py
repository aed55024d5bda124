"""Stored runs to pages."""

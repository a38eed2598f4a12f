"""Stands in for soundfile, which the HTTP server imports for its audio endpoints."""

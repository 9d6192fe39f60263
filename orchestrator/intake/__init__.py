"""Ingestion of files into the store, and resolution of their patient, eye and date."""

"""The output of `run` and `export`: tables, masks, overlays and reports."""

"""The statistics of a screening programme, and the drift of its cameras and photographers."""

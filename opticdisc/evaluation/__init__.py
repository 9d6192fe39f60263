"""Labelled sets, and the accuracy of the contours, CDRs and uncertainty estimates on them."""

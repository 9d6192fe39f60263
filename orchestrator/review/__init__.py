"""Manual operations on stored photographs: lookup, grading, corrections, erasure, explanation."""

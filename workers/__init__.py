"""What computes: finding the disc, outlining it, fusing, and their training."""

"""Finds out what a module's own code computes, and where a fused op may stand in."""

"""The gauge: added weights, and records that push them along secret signs."""

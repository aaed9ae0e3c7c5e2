"""The audit itself: draws membership, trains and stores blocks, and reaches the verdict."""

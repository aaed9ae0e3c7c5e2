"""The check of a training script by paired runs. docs/paired-runs.md describes the method."""

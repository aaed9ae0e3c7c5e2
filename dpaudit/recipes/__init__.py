"""From a TOML recipe and its overrides to a validated, calibrated experiment."""

"""The check of an unchanged Opacus script: from the log of one run to its evidence."""

"""What runs inside the script's process: it follows the data and the noise, and fills a ledger."""

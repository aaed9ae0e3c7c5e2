"""The statement of one model's privacy, joined from its audits, for a reviewer to sign."""

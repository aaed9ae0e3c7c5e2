"""Audits of training code that dpaudit does not control."""

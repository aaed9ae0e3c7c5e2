"""The record that differs between the worlds: a crafted gradient or loss, or a real input."""

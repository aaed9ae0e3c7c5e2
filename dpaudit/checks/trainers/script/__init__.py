"""Running an unchanged Opacus script once, under instruments that write a `RunLog`.

No instrument is attached to the script's model, which it may copy or save. They watch through
torch's global hooks, and through the private optimizer's own methods.
"""

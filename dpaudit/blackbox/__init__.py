"""Audits of code that is seen only by its outputs: one membership game, and two ways to play it.

`crafted` gives training code neighbours that are built from gradients, and knows their scores.
`searched` takes any function of data, and finds both the neighbours and the score by pilot runs.
"""

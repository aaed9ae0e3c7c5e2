"""Statistical tests and lower bounds, from an attack's scores and the true membership.

Every choice that is made on the scores is corrected for here.
"""

"""This package plays a seeded history of calls and faults on real servers, checked against a model.

`steps` chooses what happens, `client` makes the calls and the checks, `host` runs the servers, and `model`
says what is allowed. The seed fixes the choices, and not the moment at which a kill lands, so a failure
prints the latest steps.
"""

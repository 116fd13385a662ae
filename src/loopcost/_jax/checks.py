"""Loops whose bodies call `checkify.check`.

`checkify` cannot differentiate a custom rule that holds a check. So the checks run once, in a
plain loop whose results are dropped, and the loop that is differentiated has none.
"""

from jax.experimental import checkify
from jax.extend import core

from loopcost._jax import jaxprs, kinds
from loopcost._jax.leaves import Leaves


def without(body: core.ClosedJaxpr) -> core.ClosedJaxpr:
    if not kinds.has_checks(body):
        return body
    return jaxprs.retraced(lambda *args: jaxprs.evaluate(body, args, _dropping_checks), body)


def _dropping_checks(eqn: core.JaxprEqn, args: Leaves) -> Leaves:
    if not kinds.has_checks(eqn):
        return jaxprs.bind(eqn, args)
    _, out = checkify.checkify(lambda *args: jaxprs.bind(eqn, args))(*args)
    return out

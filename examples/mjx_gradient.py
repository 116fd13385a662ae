"""A gradient through MJX's constraint solver, beside finite differences. Needs mujoco-mjx."""

import jax
import jax.numpy as jnp
import mujoco
from mujoco import mjx

import loopcost

jax.config.update("jax_enable_x64", True)

# A solver that starts at its answer takes no step, so the gradient of its steps would be wrong.
BALL = """
<mujoco>
  <option iterations="50" tolerance="1e-12"><flag warmstart="disable"/></option>
  <worldbody>
    <geom type="plane" size="5 5 .1"/>
    <body pos="0 0 .099"><freejoint/><geom type="sphere" size=".1"/></body>
  </worldbody>
</mujoco>
"""
model = mjx.put_model(mujoco.MjModel.from_xml_string(BALL))


def loss(velocity):
    data = mjx.make_data(model).replace(qvel=velocity)
    data, _ = jax.lax.scan(lambda data, _: (mjx.step(model, data), None), data, length=20)
    return jnp.sum(data.qpos[:3] ** 2)


gradient_of = jax.jit(jax.grad(loopcost.with_scan(loss, while_loop=loopcost.while_loop)))
value, nudge = jax.jit(loss), 1e-6
for name, velocity in {"rolling": [1.0, 0.4, -0.2, 0.5, 2.0, 0.1], "at rest": [0.0] * 6}.items():
    start = jnp.array(velocity)
    ahead, behind = (jnp.array([value(start + v) for v in s * jnp.eye(6)]) for s in (nudge, -nudge))
    gradient, differences = gradient_of(start), (ahead - behind) / (2 * nudge)
    error = jnp.linalg.norm(gradient - differences) / jnp.linalg.norm(differences)
    print(f"{name}: relative error {error:.1e}")
    print(f"  gradient    {gradient}\n  differences {differences}")

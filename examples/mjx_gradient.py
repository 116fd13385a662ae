"""A gradient through MJX's constraint solver, beside finite differences. Needs mujoco-mjx."""

import jax
import jax.numpy as jnp
import mujoco
from mujoco import mjx

import loopcost

jax.config.update("jax_enable_x64", True)

BALL = """
<mujoco>
  <option iterations="50" tolerance="1e-12"/>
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


velocity, nudge = jnp.array([1.0, 0.4, -0.2, 0.5, 2.0, 0.1]), 1e-6
gradient = jax.jit(jax.grad(loopcost.with_scan(loss)))(velocity)
value = jax.jit(loss)
differences = jnp.array(
    [(value(velocity + step) - value(velocity - step)) / (2 * nudge) for step in nudge * jnp.eye(6)]
)
error = jnp.linalg.norm(gradient - differences) / jnp.linalg.norm(differences)
print(f"gradient    {gradient}\ndifferences {differences}\nrelative error {error:.1e}")

"""The only code that names a primitive, defines one, or reads its params.

A new version of JAX should break this folder and no other.
"""

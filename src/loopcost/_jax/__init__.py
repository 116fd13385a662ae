"""The only code that reads one of JAX's equations or defines a primitive.

A new version of JAX should break this folder and no other.
"""

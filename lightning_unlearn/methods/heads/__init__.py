"""The heads of a `LinearProbe`, their feature cache and their solvers."""

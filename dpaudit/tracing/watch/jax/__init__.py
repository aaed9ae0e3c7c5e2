"""JAX, whose programs are run as operations of torch. It is imported only after JAX is."""

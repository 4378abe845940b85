"""What backends are asked to do: scalar expressions, primitives, and the contract to run them."""

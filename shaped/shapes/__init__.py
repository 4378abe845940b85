"""Pure shape rules: from the operands' dims to the result's dims, or a `ShapeError`."""

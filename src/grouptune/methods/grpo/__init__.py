"""Group relative policy optimisation, on single answers and on conversations."""

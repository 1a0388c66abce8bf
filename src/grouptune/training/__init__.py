"""Sets a recipe up as a job, and trains, checks, evaluates or queries its model."""

"""Episodes that a user's own agent plays, by calling the policy at an OpenAI-compatible address."""

"""Episodes of many turns: environments, tools and OpenEnv servers."""

"""Sample groups of episodes for rows, and score them with rewards."""

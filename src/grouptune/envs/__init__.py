"""What users' own code may import about environments. The starter `consulting` does, so these names stay."""

"""Vision-language models: their towers, and the images in their prompts."""

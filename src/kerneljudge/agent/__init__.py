"""The agent loop, its tools and prompts, and model access."""

"""Loading problems and drawing their inputs."""

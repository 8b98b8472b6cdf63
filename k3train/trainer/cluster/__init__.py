"""What a job checks of its own devices and links before it takes a step."""

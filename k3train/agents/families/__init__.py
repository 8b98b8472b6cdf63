"""The shipped worlds. Each has a seeded generator, three levels and a scripted solver."""

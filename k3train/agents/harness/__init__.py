"""What stands between a model and a world: modules, which a YAML file composes."""

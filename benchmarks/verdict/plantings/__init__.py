"""Changes to a running engine. Each is a function of the engine, named as `module.function`."""

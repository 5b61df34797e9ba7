"""Runs pod manifests through the engine, on a node that exists only for the run."""

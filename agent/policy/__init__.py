"""Configuration, profiles and annotations, turned into a request."""

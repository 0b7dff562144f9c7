"""`xops.patch`: fuses the modules of a model in place."""

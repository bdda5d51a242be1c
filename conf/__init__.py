"""The Hydra configs; a package so that wheels carry them."""

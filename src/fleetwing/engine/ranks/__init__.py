"""A model that runs in worker processes: starting them, talking to them, and watching them."""

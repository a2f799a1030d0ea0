"""CarRacing environments: Gymnasium's, the batched simulator, and their wrappers."""

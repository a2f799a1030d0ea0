"""The parts of experiments.speed."""

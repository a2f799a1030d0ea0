"""The parts of an agent that the course does not have: networks, Muon and replay."""

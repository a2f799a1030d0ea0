"""Everything around the algorithm in dueling_carracing.py. CONTRIBUTING.md maps the subpackages."""

"""Tables, plots and video."""

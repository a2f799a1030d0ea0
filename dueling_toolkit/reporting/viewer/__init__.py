"""The viewer: episodes with their values and advantages, drawn by one renderer for the window and for videos."""

"""Launch the user's command, choose a route, and compare what happens with the log."""

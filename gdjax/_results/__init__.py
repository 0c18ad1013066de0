"""Results, with their text, analysis and files."""

"""Other ways to compute an equation of one lane. Each rule returns its results, or None to leave it as it is."""

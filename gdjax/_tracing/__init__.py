"""Programs, jaxprs and trees."""

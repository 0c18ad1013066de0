"""Values as users type them."""
